"""Reads GPT-Neo as a draft model, into the fused layers that `model.gpt_neo` describes."""

import re
from collections.abc import Iterator

import torch
from torch.nn import functional

from serve_app.checkpoints.formats.stored import CheckedTensors, Shape, Tensors, check_tensors
from serve_app.checkpoints.layouts.configs import GPT_NEO, Declaration
from serve_app.checkpoints.layouts.gptj import EMBEDDING, read_norm, with_stored_rows
from serve_app.model.config import GPTJ_6B, ModelConfig
from serve_app.model.gpt_neo import IDLE_UNITS
from serve_app.model.weights import Embedding, Head, Layer, Matrix, Part

_POSITIONS = "transformer.wpe.weight"
_HEAD = "lm_head.weight"
_BUFFER = re.compile(r"\.attention\.(masked_)?bias$")


def read_weights(declared: Declaration, tensors: Tensors, where: object) -> CheckedTensors:
    tensors = {name: stored for name, stored in tensors.items() if not _BUFFER.search(name)}
    if declared.fields.get("tie_word_embeddings", True) and EMBEDDING in tensors:
        tensors = {_HEAD: tensors[EMBEDDING]} | tensors
    config = with_stored_rows(declared.config, tensors, EMBEDDING)
    positions = declared.fields.count("max_position_embeddings", GPTJ_6B.context)
    check_tensors(tensors, _shapes(config) | {_POSITIONS: (positions, config.width)}, where)
    return CheckedTensors(GPT_NEO, config, tensors, _fuse)


def _shapes(config: ModelConfig) -> dict[str, Shape]:
    width = config.width
    with_biases: dict[str, Shape] = {
        "ln_1": (width,),
        "ln_2": (width,),
        "attn.attention.out_proj": (width, width),
        "mlp.c_fc": (config.inner, width),
        "mlp.c_proj": (width, config.inner),
    }
    shapes: dict[str, Shape] = dict.fromkeys((EMBEDDING, _HEAD), (config.vocab_size, width))
    shapes |= dict.fromkeys(("transformer.ln_f.weight", "transformer.ln_f.bias"), (width,))
    for layer in (f"transformer.h.{index}" for index in range(config.layers)):
        for name, shape in with_biases.items():
            shapes |= {f"{layer}.{name}.weight": shape, f"{layer}.{name}.bias": shape[:1]}
        shapes |= {f"{layer}.attn.attention.{name}_proj.weight": (width, width) for name in "qkv"}
    return shapes


def _fuse(config: ModelConfig, tensors: Tensors) -> Iterator[Part]:
    yield Embedding(tensors[EMBEDDING].read().clone())
    yield Embedding(tensors[_POSITIONS].read()[: config.context].clone())
    for index in range(config.layers):
        yield from _attention_and_mlp(config, tensors, f"transformer.h.{index}")
    output = Matrix(tensors[_HEAD].read().clone(), torch.zeros(config.vocab_size))
    yield Head(read_norm(tensors, "transformer.ln_f"), output)


def _attention_and_mlp(config: ModelConfig, tensors: Tensors, layer: str) -> tuple[Layer, Layer]:
    def read(name: str) -> torch.Tensor:
        return tensors[f"{layer}.{name}"].read().to(torch.float32, copy=True)

    query, key, value, out = (
        read(f"attn.attention.{name}_proj.weight") for name in ("q", "k", "v", "out")
    )
    query *= config.head_size**0.5  # GPT-Neo does not scale its scores, and the kernels do.
    expand = torch.cat([query, key, value, torch.zeros(IDLE_UNITS, config.width)])
    attention = Layer(
        read_norm(tensors, f"{layer}.ln_1"),
        Matrix(expand, torch.zeros(len(expand))),
        Matrix(functional.pad(out, (0, IDLE_UNITS)), read("attn.attention.out_proj.bias")),
    )
    mlp = Layer(
        read_norm(tensors, f"{layer}.ln_2"),
        Matrix(read("mlp.c_fc.weight"), read("mlp.c_fc.bias")),
        Matrix(read("mlp.c_proj.weight"), read("mlp.c_proj.bias")),
    )
    return attention, mlp
