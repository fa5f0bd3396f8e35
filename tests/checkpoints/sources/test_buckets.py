"""s3:// through pyarrow, against moto's S3 server on loopback."""

import socket
import tarfile

import pytest
import torch

from serve_app import LLM
from serve_app.checkpoints.checkpoint import open_checkpoint
from serve_app.errors import OutageError
from tests.checkpoints.builders import assert_refused, assert_same_logits, logits, save, small_gptj
from tests.support.adapters import peft_greedy, save_kinds

pytestmark = pytest.mark.slow


def test_only_what_is_needed_is_fetched(upload, folder, expected, out, archive_cache):
    (folder / "optimizer.pt").write_text("not needed")
    assert_same_logits(upload(folder, "my run/é") + "/", expected, out)
    assert not list(archive_cache.rglob("optimizer.pt"))


def test_a_new_upload_replaces_the_cached_one(upload, pristine, tmp_path, out):
    open_checkpoint(upload(pristine, "latest"))
    other = small_gptj(n_layer=1)
    assert_same_logits(upload(save(other, tmp_path / "other"), "latest"), logits(other), out)


def test_a_broken_download_goes_on(upload, pristine, expected, out, archive_cache):
    open_checkpoint(source := upload(pristine, "broken"))
    [weights] = archive_cache.rglob("model.safetensors")
    weights.with_name(".model.safetensors.partial").write_bytes(weights.read_bytes()[:999])
    weights.unlink()
    assert_same_logits(source, expected, out)


def test_a_changed_log_or_config_costs_no_download(upload, folder, archive_cache):
    open_checkpoint(upload(folder, "run"))
    for name in ("train.log", "generation_config.json"):
        (folder / name).write_text('{"top_k": 7}')
        upload(folder / name, f"run/{name}")
    assert open_checkpoint("s3://models/run").generation.values == {"top_k": 7}
    assert len(list(archive_cache.rglob("model.safetensors"))) == 1


def test_one_file_with_its_config_beside_it(upload, folder, expected, out):
    (folder / "model.safetensors").rename(folder / "epoch-2.safetensors")
    assert_same_logits(upload(folder, "run") + "/epoch-2.safetensors", expected, out)


def test_an_archive(upload, pristine, expected, tmp_path, out):
    with tarfile.open(tmp_path / "model.tar", "w") as archive:
        archive.add(pristine, "model")
    assert_same_logits(upload(tmp_path / "model.tar", "packed/model.tar"), expected, out)


def test_mesh_shards(upload, mesh, mesh_options, tmp_path):
    step = mesh.save(tmp_path / "step_1")
    found, local = (open_checkpoint(str(s), **mesh_options) for s in (upload(step, "mesh"), step))
    assert torch.equal(list(found.parts())[1].expand.weight, list(local.parts())[1].expand.weight)


def test_adapters_merged_and_not(upload, model, pristine, tmp_path):
    name, tuned = list(save_kinds(model, tmp_path / "tuned").items())[-1]
    source = upload(tmp_path / "tuned" / name, f"adapters/{name}")
    options = {"max_tokens": 5, "temperature": 0, "ignore_eos": True}
    [merged] = LLM(pristine, lora=source).generate([5, 6], **options)
    [picked] = LLM(pristine, adapters=[source]).generate([5, 6], adapter=name, **options)
    assert merged.token_ids == picked.token_ids == peft_greedy(tuned, [5, 6], 5)


def test_a_wrong_name_is_final_and_a_dead_server_is_an_outage(upload, monkeypatch):
    for source in ("s3://models/nothing", "s3://no-such-bucket/model"):
        assert_refused(source, "SOURCE does not exist")
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{unanswered.getsockname()[1]}")
        with pytest.raises(OutageError, match="could not be fetched"):
            open_checkpoint("s3://models/any")
