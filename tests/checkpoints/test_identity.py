"""A model's identity changes with the files that loading it opens, and with no others."""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

from serve_app.checkpoints import digests
from serve_app.checkpoints.identity import identify
from serve_app.checkpoints.sources.commits import begin_start
from serve_app.loading import prepare
from serve_app.serving.weights import fingerprint_of
from serve_app.settings.engine import EngineSettings
from tests.checkpoints import builders
from tests.checkpoints.builders import as_pickle, save, save_finetuneanon, small_gptj
from tests.checkpoints.quantised_builders import Kind, save_ggml, save_gptq
from tests.support.adapters import KINDS, save_adapter

CLUTTER = ("train.log", "trainer_state.json", "training_args.bin", "checkpoint-5/model.safetensors")
_opened = []
sys.addaudithook(lambda event, what: event == "open" and _opened and _opened[0].add(what[0]))


@contextmanager
def opened_files():
    _opened.append(found := set())
    try:
        yield found
    finally:
        _opened.clear()


def load(settings):
    return list(prepare(settings)[1])


def sharded(root, model, mesh):
    folder = save(model, root / "model", max_shard_size="50KB")
    (folder / "pytorch_model.bin").write_text("a second copy")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (folder / "tokenizer_config.json").write_text("{}")
    return {"model": folder}


def shards_in_a_subfolder(root, model, mesh):
    folder = save(model, root / "model", max_shard_size="50KB")
    (folder / "parts").mkdir()
    for shard in folder.glob("*.safetensors"):
        shard.rename(folder / "parts" / shard.name)
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-0', '"parts/model-0'))
    return {"model": folder}


def one_file_of_two(root, model, mesh):
    file = as_pickle(save(model, root / "model"))
    save(model, root / "model")
    return {"model": file}


def split(root, model, mesh):
    return {"model": save_finetuneanon(model, root / "model", split=True)}


def ggml(root, model, mesh):
    (folder := root / "model").mkdir()
    save_ggml(model, folder / "ggml-f16.bin", Kind.F16)
    builders.byte_tokenizer().save(str(folder / "tokenizer.json"))
    return {"model": folder}


def early_gptq(root, model, mesh):
    save_gptq(model, root / "model", early=True)
    return {"model": root / "model"}


def mesh_run(root, model, mesh):
    for step in (1, 2):
        mesh.save(root / f"model/step_{step}")
    (root / "model/meta.json").write_text('{"checkpoints": [1, 2]}')
    return {"model": root / "model"} | mesh.options(root)


def with_everything(root, model, mesh):
    for name in ("narrow", "wide"):
        save_adapter(model, root / name, **KINDS[name])
    (root / "wide/generation_config.json").write_text('{"eos_token_id": 7}')
    (root / "words").mkdir()
    builders.byte_tokenizer().save(str(root / "words/tokenizer.json"))
    np.save(root / "story.npy", np.ones((3, 32), np.float32))
    (root / "talk.jinja").write_text("{{ messages[0].content }}")
    return {
        "model": save(model, root / "model"),
        "lora": root / "narrow",
        "adapters": [str(root / "wide")],
        "tokenizer": root / "words",
        "soft_prompts": [str(root / "story.npy")],
        "chat_template": root / "talk.jinja",
    }


@pytest.mark.parametrize(
    "build",
    [
        sharded,
        shards_in_a_subfolder,
        one_file_of_two,
        split,
        ggml,
        early_gptq,
        mesh_run,
        with_everything,
    ],
)
def test_the_files_that_count_are_those_that_loading_opens(build, model, mesh, tmp_path):
    settings = EngineSettings(**build(tmp_path, model, mesh))
    for name in CLUTTER:
        (tmp_path / "model" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "model" / name).write_text("not read")
    with opened_files() as opened:
        load(settings)
    files = {path for path in tmp_path.rglob("*") if path.is_file()}
    read = files & {Path(name) for name in opened if isinstance(name, str | Path)}
    before, noticed = identify(settings), set()
    for path in files:
        content, times = path.read_bytes(), path.stat()
        path.write_bytes(content + b" ")
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        if identify(settings) != before:
            noticed.add(path)
        path.write_bytes(content)
    # This one only chooses the step, whose own files count.
    assert noticed == read - {tmp_path / "model/meta.json"}
    assert identify(settings) == before


def test_a_new_step_of_a_run_is_noticed_once_it_is_listed(model, mesh, tmp_path):
    settings = EngineSettings(**mesh_run(tmp_path, model, mesh))
    before = identify(settings)
    type(mesh)(layers=2, seed=1).save(tmp_path / "model/step_3")
    assert identify(settings) == before
    (tmp_path / "model/meta.json").write_text('{"checkpoints": [1, 2, 3]}')
    assert identify(settings) != before


def test_a_copy_is_the_same_model_and_one_changed_bit_is_not(folder, tmp_path):
    before = identify(EngineSettings(model=folder))
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    assert identify(EngineSettings(model=copy)) == before
    content = bytearray((copy / "model.safetensors").read_bytes())
    content[-5] ^= 1
    (copy / "model.safetensors").write_bytes(content)
    assert identify(EngineSettings(model=copy)) != before


def test_a_large_file_is_hashed_once_by_all_processes_until_it_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_KEPT_ON_DISK_FROM_BYTES", 1)
    monkeypatch.setattr(digests, "_SETTLED_NS", 0)
    path = tmp_path / "weights"
    for content in (b"old", b"new"):
        time.sleep(0.05)  # For the file system's clock to move.
        path.write_bytes(content)
        os.utime(path, (1, 1))
        assert digests.file_digest(path) == hashlib.sha256(content).hexdigest()
        digests._remembered.cache_clear()
        with opened_files() as opened:
            assert digests.file_digest(path) == hashlib.sha256(content).hexdigest()
        assert opened and str(path) not in map(str, opened)


def test_a_bucket(upload, folder, tmp_path, archive_cache):
    settings = EngineSettings(model=upload(folder, "latest"))
    before = identify(settings)
    assert not list(archive_cache.rglob("*.safetensors"))
    load(settings)
    upload(Path(__file__), "latest/train.log")
    assert identify(settings) == before
    other = save(small_gptj(seed=1), tmp_path / "other")
    upload(other / "model.safetensors", "latest/model.safetensors")
    assert identify(settings) != before


def test_mesh_shards_in_a_bucket(upload, mesh, tmp_path, archive_cache):
    settings = EngineSettings(model=upload(mesh.save(tmp_path / "step_1"), "mesh"))
    before = identify(settings)
    upload(Path(__file__), "mesh/shard_1/7.npz")
    assert identify(settings) != before and not list(archive_cache.rglob("*.npz"))


def test_a_hub_branch_that_moves(hub, tmp_path, monkeypatch):
    settings = EngineSettings(model=hub.name)
    before = identify(settings)
    assert "model.safetensors" not in hub.downloaded
    load(settings)
    hub.asked.clear()
    assert identify(settings) == before and hub.asked == []

    def on_a_new_machine(commit):
        hub.push(commit)
        begin_start()
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / commit))
        return identify(settings)

    (hub.folder / "README.md").write_text("Only this is new.")
    assert on_a_new_machine("a") == before
    save(small_gptj(seed=1), hub.folder)
    assert on_a_new_machine("b") != before


@pytest.mark.parametrize("name", ["model.safetensors", "model.tar", "download"])
def test_a_url_is_the_same_under_a_new_signature_but_not_after_an_upload(listen, folder, name):
    def publish():
        with tarfile.open(
            folder / ("model.tar" if name == "model.safetensors" else name), "w"
        ) as tar:
            for file in ("config.json", "model.safetensors", "tokenizer.json"):
                tar.add(folder / file, file)

    def answer(request):
        if not (path := folder / request.path[1:].partition("?")[0]).is_file():
            return 404, {}, b""
        return 200, {"ETag": f'"{hashlib.sha1(path.read_bytes()).hexdigest()}"'}, path.read_bytes()

    publish()
    url = f"{listen(answer)}/{name}?X-Amz-Signature="
    before = fingerprint_of(EngineSettings(model=url + "1"))
    load(EngineSettings(model=url + "1"))
    assert fingerprint_of(EngineSettings(model=url + "2")) == before
    save(small_gptj(seed=1), folder)
    publish()
    assert fingerprint_of(EngineSettings(model=url + "2"))[0] != before[0]


def test_weights_that_could_not_be_looked_at_are_taken_for_no_others(tmp_path):
    settings = EngineSettings(model=tmp_path / "missing")
    assert fingerprint_of(settings)[0] != fingerprint_of(settings)[0]


def test_it_needs_no_torch(folder):
    program = (
        "import sys; from serve_app.serving.weights import EngineSettings, identify;"
        "identify(EngineSettings(model=sys.argv[1])); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, folder], check=True)
