import copy
import json

import pytest
import torch
from safetensors.torch import load_file

from serve_app.checkpoints.checkpoint import open_checkpoint
from serve_app.checkpoints.formats import tensor_files
from serve_app.model.weights import Embedding, Head, Layer
from tests.checkpoints.builders import (
    ROWS,
    as_pickle,
    assert_refused,
    assert_same_logits,
    edit_json,
    edit_tensors,
    logits,
    save,
    save_finetuneanon,
    small_gptj,
)

OLD_BUFFERS = {
    "transformer.h.0.attn.bias": torch.ones(1, 1, 64, 64, dtype=torch.uint8).tril(),
    "transformer.h.0.attn.masked_bias": torch.tensor(-torch.inf).half(),
}


def test_parts_are_fused_in_order(folder, model):
    embedding, first, second, head = open_checkpoint(str(folder)).parts()
    assert [type(p) for p in (embedding, first, second, head)] == [Embedding, Layer, Layer, Head]
    attn, mlp = model.transformer.h[1].attn, model.transformer.h[1].mlp
    stacked = [linear.weight for linear in (attn.q_proj, attn.k_proj, attn.v_proj, mlp.fc_in)]
    assert torch.equal(second.expand.weight, torch.cat(stacked))
    assert torch.equal(second.expand.bias, torch.cat([torch.zeros(96), mlp.fc_in.bias]))
    assert torch.equal(
        second.contract.weight, torch.cat([attn.out_proj.weight, mlp.fc_out.weight], 1)
    )


def test_parts_outlive_changes_to_the_file(folder, model):
    embedding, *_, head = open_checkpoint(str(folder)).parts()
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes((folder / "model.safetensors").stat().st_size))
    assert torch.equal(embedding.weight, model.transformer.wte.weight)
    assert torch.equal(head.output.weight, model.lm_head.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_safetensors_shards(model, dtype, tmp_path, out):
    rounded = copy.deepcopy(model).to(dtype)
    folder = save(rounded, tmp_path / "model", max_shard_size="20KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert f"torch.{open_checkpoint(str(folder)).dtype}" == str(dtype)
    reference = small_gptj()
    reference.load_state_dict(rounded.state_dict())
    assert_same_logits(folder, logits(reference), out)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickle_with_old_buffers(folder, zipped, expected, out, monkeypatch):
    monkeypatch.setattr(tensor_files, "_REMAP_BYTES", 10_000)
    as_pickle(folder, OLD_BUFFERS, _use_new_zipfile_serialization=zipped)
    assert_same_logits(folder, expected, out)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickle_shards(folder, zipped, expected, out):
    state = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"pytorch_model-{n % 3}.bin" for n, name in enumerate(state)}
    for shard in set(places.values()):
        held = {name: state[name] for name in state if places[name] == shard}
        torch.save(held, folder / shard, _use_new_zipfile_serialization=zipped)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same_logits(folder, expected, out)


def test_a_weights_file_of_any_name_beside_its_config(folder, expected, out):
    assert_same_logits(as_pickle(folder).rename(folder / "epoch3.pt"), expected, out)


def test_config_without_optional_fields(folder, expected, out):
    optional = ("dtype", "torch_dtype", "rotary", "n_inner", "activation_function", "eos_token_id")
    edit_json(folder / "config.json", without=optional)
    assert_same_logits(folder, expected, out)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(folder, encoding, expected, out):
    for path in folder.glob("*.json"):
        path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    assert_same_logits(folder, expected, out)


@pytest.mark.parametrize(
    "changes",
    [
        {"n_inner": 48, "activation_function": "gelu", "layer_norm_epsilon": 0.1},
        {"n_embd": 512, "n_layer": 1, "rotary_dim": 64},
    ],
)
def test_other_shapes(changes, tmp_path, out):
    model = small_gptj(**changes)
    assert_same_logits(save(model, tmp_path / "model"), logits(model), out)


def test_rows_are_believed_over_the_config(folder, expected, out, caplog):
    edit_json(folder / "config.json", vocab_size=50400)
    assert_same_logits(folder, expected, out)
    assert "50400" in caplog.text
    assert f"using {ROWS}" in caplog.text


def test_embedding_bias_is_added_to_every_row(folder, model, expected, out):
    bias = torch.randn(32)
    weight = model.transformer.wte.weight.detach() - bias
    changes = {"transformer.wte.bias": bias, "transformer.wte.weight": weight}
    edit_tensors(folder / "model.safetensors", changes)
    assert_same_logits(folder, expected, out)


def test_tied_head(folder, model, out):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder / "model.safetensors", {"lm_head.weight": None})
    tied = copy.deepcopy(model)
    tied.lm_head.weight = tied.transformer.wte.weight
    assert_same_logits(folder, logits(tied), out)


@pytest.mark.parametrize("split", [False, True])
def test_finetuneanon(model, split, expected, tmp_path, out):
    folder = save_finetuneanon(model, tmp_path / "model", split)
    assert open_checkpoint(str(folder)).layout == "finetuneanon"
    assert_same_logits(folder, expected, out)


def test_split_files_are_found_by_base_name_only(model, tmp_path):
    folder = save_finetuneanon(model, tmp_path / "model", split=True)
    (folder / "b3.pt").rename(tmp_path / "b3.pt")  # Just where m.pt says that it is.
    assert_refused(folder, "lacks b3.pt")


def test_split_files_of_another_shape_need_a_config(model, tmp_path):
    folder = save_finetuneanon(model, tmp_path / "model", split=True)
    (folder / "config.json").unlink()
    assert_refused(folder, "no config.json", "GPT-J-6B's shape")


def test_split_files_of_full_size_need_no_config(tmp_path, tiny_folder):
    from transformers import GPTJConfig, GPTJForCausalLM

    with torch.device("meta"):
        shapes = {n: t.shape for n, t in GPTJForCausalLM(GPTJConfig()).state_dict().items()}
    for shape in set(shapes.values()):
        torch.save(torch.zeros(()).expand(shape), tmp_path / f"b{list(shape)}.pt")
    torch.save({name: f"b{list(shapes[name])}.pt" for name in shapes}, tmp_path / "m.pt")
    config = open_checkpoint(str(tmp_path), tokenizer=str(tiny_folder)).config
    assert (config.heads, config.rotary_dim, config.parameters) == (16, 64, 6_050_882_784)


@pytest.mark.parametrize(
    ("changes", "word"),
    [({"jax": False}, "gpt_neo"), ({"attention_layers": ["global", "local"]}, "local attention")],
)
def test_real_gpt_neo_is_refused(model, changes, word, tmp_path):
    folder = save_finetuneanon(model, tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, word)
