"""A second start reads the weights that the first one rounded."""

import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from serve_app import loading
from serve_app.checkpoints import rounded
from serve_app.checkpoints.layouts.quantised import named_tensors
from serve_app.errors import CheckpointError
from serve_app.settings.engine import EngineSettings

pytestmark = pytest.mark.slow


@pytest.fixture
def model(offline_folder, tmp_path):
    return shutil.copytree(offline_folder, tmp_path / "model")


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(rounded, "FEWEST_PARAMETERS", 0)
    return lambda: sorted(tmp_path.glob("assets/gptj-serve/rounded/*/*"))


@pytest.fixture
def start(model, entries, monkeypatch):
    """Gives the weights' bytes, and whether any were rounded for it."""
    calls, prepare_part = [], loading.prepare_part
    monkeypatch.setattr(
        loading, "prepare_part", lambda *given: calls.append(1) or prepare_part(*given)
    )

    def start(quantize="int8", **settings):
        calls.clear()
        info, parts = loading.prepare(
            EngineSettings(model=str(model), quantize=quantize, **settings)
        )
        parts = list(parts)
        tensors = named_tensors(info.config, parts)
        found = {name: own.view(torch.uint8).numpy().tobytes() for name, own in tensors}
        return (found, parts[1].expand.rotation), bool(calls)

    return start


def retrain(model):
    file = model / "model.safetensors"
    save_file({name: own * 2 for name, own in load_file(file).items()}, file)


@pytest.mark.parametrize("scheme", ["int8", "int4", "fp8"])
def test_the_second_start_has_the_same_weights_and_rounds_nothing(start, entries, scheme):
    expected, _ = start(scheme, cache_rounded=False)
    assert entries() == []
    assert start(scheme) == (expected, True)
    assert start(scheme, max_batch_size=3) == (expected, False)


def test_other_weights_or_settings_are_rounded_afresh_and_few_are_kept(start, model, entries):
    start()
    for settings in [{"dtype": "bfloat16"}, {"device": "cuda"}, {"quantize": "int4"}]:
        assert start(**settings) == start(**settings, cache_rounded=False)
    assert len(entries()) == rounded.MODELS_KEPT
    retrain(model)
    assert start("int4") == start("int4", cache_rounded=False)


def test_weights_that_change_while_they_are_read_are_not_kept(model, entries):
    _, parts = loading.prepare(EngineSettings(model=str(model), quantize="int8"))
    next(parts)
    (model / "generation_config.json").write_text("{}")
    assert list(parts)
    assert entries() == []


@pytest.mark.parametrize("length", [0, 100, -10])
def test_a_damaged_entry_is_replaced(start, entries, length):
    expected, _ = start()
    file = entries()[0] / "1.pt"
    file.write_bytes(file.read_bytes()[:length])
    assert start() == (expected, True)
    assert start() == (expected, False)


@pytest.mark.parametrize("zeroed", [1, 2**20])
def test_an_entry_with_some_bytes_zeroed_is_replaced(start, entries, zeroed):
    expected, _ = start()
    file = entries()[0] / "1.pt"
    data = bytearray(file.read_bytes())
    first = next(at for at in range(len(data) // 4, len(data)) if data[at])
    data[first : first + zeroed] = bytes(zeroed)
    file.write_bytes(data)
    assert start() == (expected, True)
    assert start() == (expected, False)


def test_a_disk_that_fills_up_costs_only_the_cache(start, entries, monkeypatch):
    expected, _ = start(cache_rounded=False)
    save = torch.save
    monkeypatch.setattr(
        torch, "save", lambda part, to: save(part, "/dev/full" if to.stem == "1" else to)
    )
    assert start() == (expected, True)
    assert entries() == []


def test_a_fault_in_rounding_is_not_hidden(start, entries, monkeypatch):
    def fail(*_):
        raise CheckpointError("it overflows")

    monkeypatch.setattr(loading, "prepare_part", fail)
    with pytest.raises(CheckpointError, match="it overflows"):
        start()
    assert entries() == []
