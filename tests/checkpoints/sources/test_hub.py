"""The real hub client, against a small hub on loopback."""

import shutil
import threading

import pytest
import torch
from huggingface_hub import constants, hf_hub_download, snapshot_download

from serve_app import LLM
from serve_app.checkpoints.checkpoint import open_checkpoint
from serve_app.checkpoints.identity import identify
from serve_app.checkpoints.sources.commits import begin_start, pinned_commits
from serve_app.checkpoints.survey import survey
from serve_app.cli.inspect import inspect
from serve_app.errors import CheckpointError, OutageError
from serve_app.settings.engine import EngineSettings
from tests.checkpoints.builders import (
    IDS,
    as_pickle,
    assert_refused,
    assert_same_logits,
    edit_json,
    logits,
    save,
    small_gptj,
)
from tests.checkpoints.quantised_builders import Kind, save_ggml
from tests.support.adapters import KINDS, save_adapter


def test_only_the_needed_files_are_downloaded_and_only_once(hub, expected, out):
    as_pickle(hub.folder)
    for copy in ("flax_model.msgpack", "tf_model.h5", "vocab.json"):
        (hub.folder / copy).write_text("not needed")
    open_checkpoint(hub.name)
    assert sorted(hub.downloaded) == [
        "config.json",
        "generation_config.json",
        "pytorch_model.bin",
        "tokenizer.json",
    ]
    assert f"/{hub.name}/resolve/{hub.commit}/pytorch_model.bin" in hub.asked
    hub.asked.clear()
    assert_same_logits(hub.name, expected, out)
    assert hub.asked == []


def test_shards_are_preferred_to_a_pickle(hub, model, expected, tmp_path, out):
    hub.folder = save(model, tmp_path / "sharded", max_shard_size="50KB")
    (hub.folder / "pytorch_model.bin").write_text("not needed")
    assert_same_logits(hub.name, expected, out)
    assert "pytorch_model.bin" not in hub.downloaded


@pytest.mark.parametrize("pickled", [False, True])
def test_a_mirror_whose_404_says_no_more(hub, expected, out, pickled):
    hub.absent = {}
    if pickled:
        as_pickle(hub.folder)
    assert_same_logits(hub.name, expected, out)


def test_the_cache_remembers_absent_files(hub):
    edit_json(hub.folder / "config.json", eos_token_id=None)  # So that optional files are sought.
    open_checkpoint(hub.name)
    assert any("tokenizer_config.json" in path for path in hub.asked)
    hub.asked.clear()
    open_checkpoint(hub.name)
    assert hub.asked == []


def test_gptj_6b_defaults_to_its_float16_branch(hub):
    hub.name, hub.branch = "EleutherAI/gpt-j-6B", "float16"
    assert open_checkpoint(hub.name).config.layers == 2
    assert_refused(hub.name, "no revision 'main'", revision="main")


def test_wrong_name(hub):
    assert_refused("me/tunde", "neither a folder here nor a model", "HF_TOKEN")


def test_not_cached_and_offline(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_refused(hub.name, "not cached", "network")


def test_another_architecture_is_refused_before_its_weights_are_fetched(hub):
    edit_json(hub.folder / "config.json", model_type="llama")
    assert_refused(hub.name, "llama")
    assert hub.downloaded == ["config.json"]


@pytest.mark.parametrize("subfolder", ["", "2023-04/"])
def test_one_file_of_a_repository(hub, model, tmp_path, out, subfolder):
    hub.folder = tmp_path / "repository"
    (hub.folder / subfolder).mkdir(parents=True)
    (hub.folder / subfolder / "ggml-model-f16.bin").write_text("not needed")
    meant = save_ggml(model, hub.folder / subfolder / "ggml-model-q4_0.bin", Kind.Q4_0)
    source = f"{hub.name}/{subfolder}ggml-model-q4_0.bin"
    assert survey(EngineSettings(model=source)) is None and hub.downloaded == []
    assert_same_logits(source, logits(meant), out)
    assert sorted(hub.downloaded) == [
        f"{subfolder}ggml-model-q4_0.bin",
        f"{subfolder}tokenizer.json",
    ]
    hub.asked.clear()
    open_checkpoint(source)
    assert hub.asked == []
    assert_refused(f"{hub.name}/{subfolder}ggml-q5.bin", "has no file ggml-q5.bin")
    assert_refused(
        hub.name, "several weights files", f"Name one of them, as SOURCE/{subfolder}ggml"
    )


def test_a_named_file_is_read_in_place_of_the_usual_one(hub, expected, out):
    as_pickle(hub.folder)
    (hub.folder / "model.safetensors").write_text("not needed")
    assert_same_logits(f"{hub.name}/pytorch_model.bin", expected, out)


def test_an_archive_in_a_repository(hub, pristine, expected, out):
    shutil.make_archive(hub.folder / "slim", "gztar", pristine)
    assert survey(EngineSettings(model=f"{hub.name}/slim.tar.gz")) is None and not hub.downloaded
    assert_same_logits(f"{hub.name}/slim.tar.gz", expected, out)


def test_a_mistyped_path_is_not_sought_on_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_refused("model/run/pytorch_model.bin", "does not exist")
    assert hub.asked == []


def test_a_gguf_repository_is_refused_by_name(hub):
    (hub.folder / "model.safetensors").rename(hub.folder / "model.Q4_0.gguf")
    assert_refused(hub.name, "model.Q4_0.gguf", "GGUF")


def test_inspect_downloads_no_weights(hub, capsys):
    inspect(hub.name)
    assert hub.downloaded == ["config.json"]
    assert "config.json only" in capsys.readouterr().out
    open_checkpoint(hub.name)
    inspect(hub.name)
    assert "every tensor" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["me/tuned", "EleutherAI/gpt-j-6b"])
def test_single_cached_files_are_enough_offline(hub, monkeypatch, name):
    hub.name = name
    edit_json(hub.folder / "config.json", eos_token_id=None)  # So that optional files are sought.
    for file in ("config.json", "model.safetensors", "tokenizer.json"):
        hf_hub_download(name, file)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(name).config.layers == 2


def test_a_tokenizer_that_may_exist_is_not_replaced_by_gpt2s_offline(hub, monkeypatch):
    for file in ("config.json", "model.safetensors"):
        hf_hub_download(hub.name, file)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_refused(hub.name, "tokenizer.json is not cached")


def test_a_whole_download_tells_offline_which_files_there_are(hub, monkeypatch):
    (hub.folder / "tokenizer.json").unlink()
    snapshot_download(hub.name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_refused(hub.name, "has no tokenizer.json or vocab.json")


def test_a_start_looks_at_the_config_alone(hub):
    assert survey(EngineSettings(model=hub.name)).layers == 2
    assert hub.downloaded == ["config.json"]


def test_a_download_shows_its_progress_in_a_log(hub, capsys):
    open_checkpoint(hub.name)
    log = capsys.readouterr().err
    assert "model.safetensors: 100% of " in log and "\r" not in log


@pytest.mark.parametrize("failing", ["/api/", "model.safetensors", "generation_config.json"])
def test_an_outage_is_told_from_a_refusal_and_costs_no_file(hub, failing, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client's own back-off.
    edit_json(hub.folder / "generation_config.json", eos_token_id=[256, 7])
    hub.down = lambda path: failing in path
    with pytest.raises(OutageError):
        open_checkpoint(hub.name)
    hub.down = lambda path: False
    assert open_checkpoint(hub.name).other_end_tokens == (7,)


def start(source, **settings):
    return LLM(source, kv_cache_tokens=64, **settings)


def assert_serves(llm, model, **options):
    (found,) = llm.generate(IDS[0].tolist(), max_tokens=1, logits=True, **options)
    wanted = model(IDS).logits[0, -1].detach()
    torch.testing.assert_close(torch.tensor(found.logits[-1]), wanted, atol=2e-4, rtol=0)


def push_another_model(hub):
    save(other := small_gptj(seed=1), hub.folder)
    hub.push("a")
    return other


@pytest.mark.slow
def test_each_start_asks_once_and_follows_a_push(hub, model, monkeypatch):
    start(hub.name)
    hub.asked.clear()
    assert_serves(start(hub.name, tokenizer=hub.name), model)
    identify(EngineSettings(model=hub.name))
    assert hub.asked == [f"/api/models/{hub.name}/revision/main"]
    other = push_another_model(hub)
    assert_serves(start(hub.name), other)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_serves(start(hub.name), other)
    assert hub.commit in hf_hub_download(hub.name, "model.safetensors")


def test_a_named_commit_needs_no_question(hub):
    start(hub.name, revision=hub.commit)
    assert not any("/revision/" in path for path in hub.asked)


def test_a_push_during_a_start_does_not_reach_its_other_processes(hub, expected, out):
    open_checkpoint(hub.name)
    handed_on = dict(pinned_commits)
    push_another_model(hub)
    begin_start(handed_on)
    assert_same_logits(hub.name, expected, out)


@pytest.mark.parametrize("failing", ["model.safetensors", "tokenizer.json"])
def test_a_failed_download_of_a_push_leaves_the_cached_model(hub, model, failing, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client's own back-off.
    start(hub.name)
    push_another_model(hub)
    hub.down = lambda path: failing in path
    with pytest.raises(OutageError):
        start(hub.name)
    hub.down = lambda path: True
    assert_serves(start(hub.name), model)


def test_a_hub_that_never_answers_is_given_up_on(hub, model, monkeypatch, caplog):
    start(hub.name)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    released = threading.Event()
    hub.down = lambda path: released.wait(60)
    hub.asked.clear()
    assert_serves(start(hub.name), model)
    released.set()
    assert len(hub.asked) <= 1 and f"Using the cached copy of {hub.name}" in caplog.text


def test_a_repository_that_has_gone_is_not_served_from_the_cache(hub):
    start(name := hub.name)
    hub.name = "me/renamed"
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE=1 uses the cached copy"):
        start(name)


@pytest.mark.slow
def test_a_pushed_adapter_serves_from_the_next_start_on(hub, model, pristine, tmp_path):
    hub.folder = tmp_path / "adapter"
    old = save_adapter(model, hub.folder, **KINDS["narrow"])
    running = start(pristine, adapters=hub.name)
    new = save_adapter(model, hub.folder, seed=2, **KINDS["narrow"])
    hub.push("a")
    assert_serves(start(pristine, adapters=hub.name), new, adapter="tuned")
    assert_serves(start(pristine, lora=hub.name), new)
    hub.asked.clear()
    assert_serves(running, old, adapter="tuned")
    assert hub.asked == []
    start(pristine, lora=hub.name)
    identify(EngineSettings(lora=hub.name))
    assert hub.asked == [f"/api/models/{hub.name}/revision/main"]
