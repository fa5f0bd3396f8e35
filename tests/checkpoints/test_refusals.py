import json
import os

import pytest
import torch
from safetensors.torch import load_file

from serve_app.checkpoints.checkpoint import open_checkpoint
from tests.checkpoints.builders import (
    as_pickle,
    assert_refused,
    edit_json,
    edit_tensors,
    save,
    truncate,
)

Q = "transformer.h.1.attn.q_proj.weight"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12106053103\n"


def with_value(value, dtype=torch.float32):
    tensor = torch.zeros(32, 32, dtype=dtype)
    tensor[17, 5] = value
    return tensor


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({Q: None}, ["lacks", Q]),
        ({"lm_head.bias": None}, ["lacks lm_head.bias"]),
        ({"transformer.h.2.ln_1.bias": torch.zeros(32)}, ["unexpected", "h.2.ln_1.bias"]),
        ({Q: torch.zeros(32, 31)}, [Q, "[32, 31]", "[32, 32]"]),
        ({Q: with_value(torch.nan)}, [Q, "NaN"]),
        ({Q: with_value(torch.nan, torch.bfloat16)}, [Q, "NaN"]),
        ({Q: with_value(-torch.inf, torch.float16)}, [Q, "infinity"]),
        ({Q: with_value(1, torch.int32)}, [Q, "int32"]),
        ({Q: with_value(1, torch.int8), f"{Q}.SCB": torch.ones(32)}, [Q, "bitsandbytes"]),
        ({Q: with_value(1, torch.uint8), f"{Q}.absmax": torch.ones(1)}, [Q, "bitsandbytes"]),
    ],
)
def test_bad_tensors(folder, changes, words):
    edit_tensors(folder / "model.safetensors", changes)
    assert_refused(folder, "model.safetensors", *words)


def test_tensors_are_read_only_as_parts_are_taken(folder, model):
    edit_tensors(folder / "model.safetensors", {Q: with_value(torch.nan)})
    parts = open_checkpoint(str(folder)).parts()
    _, first = next(parts), next(parts)
    assert torch.equal(first.norm.bias, model.transformer.h[0].ln_1.bias)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "llama"}, ["llama", "GPT-J, CodeGen and Pythia"]),
        ({"quantization_config": {"load_in_8bit": True}}, ["bitsandbytes"]),
        ({"quantization_config": {"quant_method": "awq"}}, ["awq"]),
        ({"quantization_config": {"quant_method": "gptq", "is_marlin_format": True}}, ["marlin"]),
        ({"activation_function": "relu"}, ["activation_function", "relu"]),
        ({"n_head": 3}, ["3 heads"]),
        ({"n_head": 0}, ["n_head", "positive"]),
        ({"n_layer": "two"}, ["n_layer", '"two"']),
        ({"n_layer": 1.5}, ["n_layer", "whole"]),
        ({"n_layer": 10**9}, ["limit"]),
        ({"n_layer": 3}, ["lacks transformer.h.2"]),
        ({"n_positions": 10**6}, ["limit of 32768"]),
        ({"rotary_dim": 18}, ["rotary size 18"]),
    ],
)
def test_bad_configs(folder, changes, words):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, *words)


@pytest.mark.parametrize("text", ["", '{"n_embd": ', "[]"])
def test_config_that_is_no_json_object(folder, text):
    (folder / "config.json").write_text(text)
    assert_refused(folder, "config.json", "JSON")


def test_no_head_though_the_config_promises_one(model, tmp_path):
    folder = save(model.transformer, tmp_path / "model")
    edit_json(folder / "config.json", architectures=["GPTJForCausalLM"])
    assert_refused(folder, "no LM head", "GPTJModel")


@pytest.mark.parametrize("keep", [0, 0.001, 0.6, 0.9999])
@pytest.mark.parametrize("form", ["safetensors", "zip", "old"])
def test_truncated_file(folder, form, keep):
    path = folder / "model.safetensors"
    if form != "safetensors":
        path = as_pickle(folder, _use_new_zipfile_serialization=form == "zip")
    truncate(path, keep)
    assert_refused(folder, path.name, "truncated")


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "tokenizer.json"])
def test_lfs_pointer(folder, name):
    if name.endswith(".bin"):
        as_pickle(folder)
    (folder / name).write_text(LFS_POINTER)
    assert_refused(folder, name, "git lfs pull")


def test_gguf(tmp_path):
    (tmp_path / "q4.gguf").write_bytes(b"GGUF" + bytes(100))
    assert_refused(tmp_path, "q4.gguf", "GGUF")
    assert_refused(tmp_path / "q4.gguf", "GGUF")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_cannot_run_code(folder, tmp_path, zipped):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    as_pickle(folder, {"extra": MakesFolder()}, _use_new_zipfile_serialization=zipped)
    assert_refused(folder, "pytorch_model.bin", "would run code")
    assert not (tmp_path / "ran").exists()


def test_a_training_state_is_not_a_model(folder):
    state = {"module": load_file(folder / "model.safetensors"), "step": 3}
    torch.save(state, as_pickle(folder))
    assert_refused(folder, "module", "not a tensor")


@pytest.mark.parametrize("place", ["../outside.safetensors", "{}/outside.safetensors"])
def test_an_index_cannot_leave_its_folder(folder, tmp_path, place):
    (folder / "model.safetensors").rename(tmp_path / "outside.safetensors")
    index = {"weight_map": {Q: place.format(tmp_path)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_refused(folder, "outside its folder")


def test_missing_and_mixed_shards(model, tmp_path):
    folder = save(model, tmp_path / "model", max_shard_size="50KB")
    first, second, *_ = sorted(folder.glob("*.safetensors"))
    second.write_bytes(first.read_bytes())
    assert_refused(folder, second.name, "repeats")
    second.unlink()
    assert_refused(folder, f"lacks {second.name}")


def test_incomplete_folders(folder):
    (folder / "model.safetensors").unlink()
    assert_refused(folder, "no weights")
    (folder / "config.json").unlink()
    assert_refused(folder, "no config.json")
    (folder / "adapter_config.json").write_text("{}")
    assert_refused(folder, "PEFT adapter")


@pytest.mark.parametrize(
    "source", ["./absent", "/absent/model", "absent.tar.zstd", "~absent/m", "./" + "x" * 300]
)
def test_a_missing_path_is_not_taken_for_a_hub_id(source):
    assert_refused(source, "does not exist")


def test_options_that_do_not_apply(folder):
    assert_refused(folder, "only a hub model", revision="float16")
    assert_refused(folder, "only for mesh", training_config=str(folder / "config.json"))
