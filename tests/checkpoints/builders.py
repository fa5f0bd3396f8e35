"""Small checkpoints in each layout, written without any of the readers' code."""

import json
from contextlib import contextmanager

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

from serve_app.checkpoints.checkpoint import open_checkpoint
from serve_app.checkpoints.export.writer import write_checkpoint
from serve_app.errors import CheckpointError
from tests.support.engines import load_engine
from tests.support.http import LocalEngineClient, serving
from tests.support.models import random_gptj

ROWS, END = 272, 256
IDS = torch.randint(0, 256, (1, 12), generator=torch.Generator().manual_seed(0))
SHAPE = {"n_embd": 32, "n_layer": 2, "n_head": 2, "rotary_dim": 8, "n_positions": 64}


def small_gptj(**changes):
    tokens = {"vocab_size": ROWS, "bos_token_id": END, "eos_token_id": END}
    return random_gptj(**(SHAPE | tokens | changes))


def byte_tokenizer(end="<|endoftext|>"):
    """A token for each byte, then the end token."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({symbol: n for n, symbol in enumerate(alphabet)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([end])
    return tokenizer


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def edit_json(path, without=(), **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: values[key] for key in values if key not in without}))


def edit_tensors(path, changes):
    """A change of None removes the tensor."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)


def as_pickle(folder, extra=None, **options):
    tensors = load_file(folder / "model.safetensors") | (extra or {})
    torch.save(tensors, folder / "pytorch_model.bin", **options)
    (folder / "model.safetensors").unlink()
    return folder / "pytorch_model.bin"


def truncate(path, keep=0.6):
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * keep)])


def save_finetuneanon(model, folder, split=False):
    """GPT-Neo's names, with a part of the embedding moved into a bias."""
    folder.mkdir()
    state = {}
    for name, tensor in model.state_dict().items():
        name = name.replace("attn", "attn.attention").replace("fc_in", "c_fc")
        state[name.replace("fc_out", "c_proj")] = tensor.clone()
    state["transformer.wte.bias"] = torch.randn(SHAPE["n_embd"])
    state["transformer.wte.weight"] -= state["transformer.wte.bias"]
    for buffer in ("bias", "masked_bias", "sin", "cos"):
        state[f"transformer.h.0.attn.attention.{buffer}"] = torch.tensor(-torch.inf)
    if split:
        for number, tensor in enumerate(state.values()):
            torch.save(tensor, folder / f"b{number}.pt")
        places = ("j6b_ckpt/b{}.pt", "/elsewhere/b{}.pt", "C:\\models\\b{}.pt", "../b{}.pt")
        torch.save({name: places[n % 4].format(n) for n, name in enumerate(state)}, folder / "m.pt")
    else:
        torch.save(state, folder / "pytorch_model.bin")
    config = {
        "model_type": "gpt_neo",
        "jax": True,
        "rotary": True,
        "rotary_dim": SHAPE["rotary_dim"],
        "num_layers": SHAPE["n_layer"],
        "num_heads": SHAPE["n_head"],
        "hidden_size": SHAPE["n_embd"],
        "intermediate_size": None,
        "vocab_size": ROWS,
        "attention_types": [["global"], SHAPE["n_layer"]],
    }
    (folder / "config.json").write_text(json.dumps(config))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


@torch.no_grad()
def logits(model):
    return model.eval()(IDS).logits[0]


def load_converted(folder):
    from transformers import GPTJForCausalLM

    model, report = GPTJForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@contextmanager
def served(source, **settings):
    engine_client = LocalEngineClient(load_engine(source, **settings))
    try:
        with serving(engine_client) as api:
            yield api
    finally:
        engine_client.thread.close()


def assert_same_logits(source, expected, out, **options):
    """Convert `source` to `out`, and run that in transformers."""
    write_checkpoint(open_checkpoint(str(source), **options), out, torch.float32)
    torch.testing.assert_close(logits(load_converted(out)), expected, atol=2e-4, rtol=1e-4)


def assert_refused(source, *words, **options):
    with pytest.raises(CheckpointError) as caught:
        list(open_checkpoint(str(source), **options).parts())
    message = str(caught.value)
    assert "\n" not in message
    for word in words:
        # A test's folder is named after the test, which must not count as a match.
        assert word in message.replace(str(source), "SOURCE"), message
