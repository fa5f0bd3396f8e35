import json
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from serve_app.checkpoints.export import writer
from serve_app.checkpoints.sources.atomic import atomic_folder
from serve_app.checkpoints.summary import footprints
from serve_app.cli.convert import convert
from serve_app.cli.inspect import inspect
from serve_app.errors import CheckpointError
from serve_app.model.config import GPTJ_6B
from tests.checkpoints.builders import assert_refused, edit_tensors, load_converted, logits

GPTJ = Path(sys.executable).with_name("gptj")
KILLED_BEFORE_THE_HEAD = """
import os, pathlib, signal, sys
from serve_app.checkpoints.export import writer
from serve_app.checkpoints.checkpoint import open_checkpoint
from serve_app.checkpoints.formats.stored import Stored

read = Stored.read
def read_or_die(stored):
    return os.kill(os.getpid(), signal.SIGKILL) if "lm_head" in stored.origin else read(stored)
Stored.read, writer.SHARD_BYTES = read_or_die, 20_000
writer.write_checkpoint(open_checkpoint(sys.argv[1]), pathlib.Path(sys.argv[2]), writer.torch.half)
"""


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.slow
def test_the_command(mesh, mesh_options, tmp_path, out):
    command = [GPTJ, "convert", mesh.save(tmp_path / "step_1"), out, "--dtype", "float32"]
    command += [
        "--config",
        mesh_options["training_config"],
        "--tokenizer",
        mesh_options["tokenizer"],
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Converting: 100%" in done.stderr
    torch.testing.assert_close(logits(load_converted(out)), mesh.logits(), atol=2e-4, rtol=1e-4)
    again = subprocess.run(command, capture_output=True, text=True)
    assert again.returncode == 1
    assert again.stderr == f"error: {out} exists. Choose another name, or pass --overwrite\n"


def test_shards_hold_the_same_bits_in_the_stored_dtype(folder, tmp_path, out, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 20_000)
    convert(str(folder), tmp_path / "half", dtype="bfloat16")
    convert(str(tmp_path / "half"), out)
    places = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(places.values())) > 3
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    source, written = load_file(folder / "model.safetensors"), load_converted(out).state_dict()
    torch.testing.assert_close(
        written, {n: t.bfloat16() for n, t in source.items()}, atol=0, rtol=0
    )


def test_float16_overflow(folder, tmp_path, out):
    name = "transformer.h.1.mlp.fc_out.bias"
    edit_tensors(folder / "model.safetensors", {name: torch.full((32,), -70000.0)})
    with pytest.raises(CheckpointError, match=f"{name}.*overflows float16.*bfloat16"):
        convert(str(folder), out, dtype="float16")
    assert names(tmp_path) == ["model"]


@pytest.mark.slow
def test_a_kill_leaves_nothing_that_loads(folder, expected, tmp_path, out):
    killed = subprocess.run([sys.executable, "-c", KILLED_BEFORE_THE_HEAD, folder, out])
    assert killed.returncode == -signal.SIGKILL
    assert not out.exists()
    [remains] = tmp_path.glob(".*/new")
    assert names(remains)
    assert_refused(remains, "no config.json")
    convert(str(folder), out)
    assert names(tmp_path) == ["model", "out"]
    assert torch.equal(logits(load_converted(out)), expected)


def test_a_failed_write_keeps_the_old_model(folder, tmp_path, out):
    convert(str(folder), out, dtype="float16")
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"could not be written.*free space"):
            convert(str(folder), out, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before
    assert names(tmp_path) == ["model", "out"]
    convert(str(folder), out, overwrite=True)
    assert load_converted(out).dtype == torch.float32


def test_too_little_space_is_found_before_writing(folder, tmp_path, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(CheckpointError, match="Make room"):
        convert(str(folder), out)
    assert names(tmp_path) == ["model"]


def test_overwrite_replaces_only_another_model(folder, tmp_path):
    for target in (tmp_path, folder / "config.json"):
        with pytest.raises(CheckpointError, match="not a model"):
            convert(str(folder), target, overwrite=True)
    with pytest.raises(CheckpointError, match="would delete"):
        convert(str(folder), folder, overwrite=True)


def test_an_empty_folder_and_missing_parents_are_fine(folder, out):
    (out / "empty").mkdir(parents=True)
    for target in (out / "empty", out / "a/b"):
        convert(str(folder), target)
        assert "config.json" in names(target)


def test_two_conversions_do_not_mix(folder, out):
    with atomic_folder(out) as first:
        (first / "mine").touch()
        with pytest.raises(CheckpointError, match="Another process"):
            convert(str(folder), out)
    assert names(out) == ["mine"]


def test_inspect_needs_neither_values_nor_a_tokenizer(folder, model, capsys):
    edit_tensors(folder / "model.safetensors", {"lm_head.bias": torch.full((272,), torch.nan)})
    (folder / "tokenizer.json").unlink()
    inspect(str(folder))
    report = capsys.readouterr().out
    facts = ("Hugging Face GPT-J", "2 layers, width 32, 2 heads of 16", "Stored as   float32")
    for fact in (*facts, f"{model.num_parameters():,}", "16 GB GPU", "int8"):
        assert fact in report


def test_what_fits_of_gptj_6b():
    table = {
        need.precision: (round(need.weight_bytes / 1e9, 1), *map(need.sequences, (16, 24, 80)))
        for need in footprints(GPTJ_6B)
    }
    assert table["float32"] == (24.2, None, None, 28)
    assert table["float16"] == table["bfloat16"] == (12.1, 2, 11, 70)
    assert table["int8"] == (6.3, 8, 17, 76)
