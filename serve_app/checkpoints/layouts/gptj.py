"""Reads Hugging Face's GPT-J layout. The other GPT-J layouts are renamed to this one."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace

import torch

from serve_app.checkpoints.formats.stored import (
    CheckedTensors,
    Shape,
    Tensors,
    as_floats,
    check_tensors,
)
from serve_app.checkpoints.layouts.configs import GPTJ, Declaration
from serve_app.checkpoints.layouts.masks import is_prefix_lm
from serve_app.model.config import ModelConfig
from serve_app.model.weights import Embedding, Head, Layer, Matrix, Norm, Part, stacked

logger = logging.getLogger(__name__)

EMBEDDING = "transformer.wte.weight"
EMBEDDING_BIAS = "transformer.wte.bias"
_BUFFER = re.compile(r"\.attn\.(bias|masked_bias|embed_positions)$")


def shapes(config: ModelConfig) -> dict[str, Shape]:
    """Return the name and shape of every tensor of a GPT-J."""
    width = config.width
    inner = config.inner
    rows = config.vocab_size
    layer: dict[str, Shape] = {
        "ln_1.weight": (width,),
        "ln_1.bias": (width,),
        **{f"attn.{name}_proj.weight": (width, width) for name in ("q", "k", "v", "out")},
        "mlp.fc_in.weight": (inner, width),
        "mlp.fc_in.bias": (inner,),
        "mlp.fc_out.weight": (width, inner),
        "mlp.fc_out.bias": (width,),
    }
    lm_head: dict[str, Shape] = {"lm_head.weight": (rows, width), "lm_head.bias": (rows,)}
    return {
        EMBEDDING: (rows, width),
        **{
            f"transformer.h.{n}.{name}": layer[name] for n in range(config.layers) for name in layer
        },
        "transformer.ln_f.weight": (width,),
        "transformer.ln_f.bias": (width,),
        **(lm_head if config.has_lm_head else {}),
    }


def read_weights(declared: Declaration, tensors: Tensors, where: object) -> CheckedTensors:
    return as_weights(GPTJ, declared.config, with_tied_head(declared, tensors), where)


def with_tied_head(declared: Declaration, tensors: Tensors) -> Tensors:
    """Use the embedding as the LM head, if the config ties them and no LM head is stored."""
    is_tied = declared.fields.get("tie_word_embeddings") and declared.config.has_lm_head
    if is_tied and EMBEDDING in tensors:
        return {"lm_head.weight": tensors[EMBEDDING]} | tensors
    return tensors


def as_weights(layout: str, config: ModelConfig, tensors: Tensors, where: object) -> CheckedTensors:
    """Validate tensors that have GPT-J's names."""
    prefix_lm = is_prefix_lm(tensors, where)
    tensors = {name: stored for name, stored in tensors.items() if not _BUFFER.search(name)}
    config = with_stored_rows(config, tensors, EMBEDDING)
    expected = shapes(config)
    packed = [name.replace(".weight", ".bias") for name in tensors if tensors[name].form]
    for name in [EMBEDDING_BIAS, *(name for name in packed if name.endswith("_proj.bias"))]:
        if name in tensors:
            expected[name] = (config.width,)
    check_tensors(tensors, expected, where)
    linears = [name for name, shape in expected.items() if ".h." in name and len(shape) == 2]
    if all(tensors[name].load_int4 for name in linears):
        return CheckedTensors(layout, config, tensors, fuse, "int4", prefix_lm=prefix_lm)
    return CheckedTensors(layout, config, as_floats(tensors), fuse, prefix_lm=prefix_lm)


def with_stored_rows(config: ModelConfig, tensors: Tensors, embedding: str) -> ModelConfig:
    """Take the vocabulary size from the embedding, since fine-tunes often keep an old config."""
    stored = tensors.get(embedding)
    if stored is None or len(stored.shape) != 2 or stored.shape[0] == config.vocab_size:
        return config
    rows = stored.shape[0]
    logger.warning(
        "The config gives a vocabulary of %d, but %s has %d rows: using %d",
        config.vocab_size,
        stored.origin,
        rows,
        rows,
    )
    return replace(config, vocab_size=rows)


def fuse(config: ModelConfig, tensors: Tensors) -> Iterator[Part]:
    """Yield the embedding, then each layer, then the final norm with the LM head.

    A layer has two fused matrices: q, k, v and fc_in in one, and out_proj and fc_out in the other.
    """
    yield _embedding(tensors)
    for index in range(config.layers):
        yield _layer(config, tensors, f"transformer.h.{index}")
    output = None
    if config.has_lm_head:
        matrix = tensors["lm_head.weight"].read_matrix(tensors["lm_head.bias"].read())
        output = matrix.map(torch.clone)
    yield Head(read_norm(tensors, "transformer.ln_f"), output)


def read_norm(tensors: Tensors, name: str) -> Norm:
    return Norm(tensors[f"{name}.weight"].read().clone(), tensors[f"{name}.bias"].read().clone())


def _embedding(tensors: Tensors) -> Embedding:
    if EMBEDDING_BIAS not in tensors:
        table = tensors[EMBEDDING].read_matrix(torch.zeros(0))
        return Embedding(table.weight.clone(), table.scale, table.offset)
    weight = tensors[EMBEDDING].read().to(torch.float32, copy=True)
    return Embedding(weight.add_(tensors[EMBEDDING_BIAS].read()))


def _layer(config: ModelConfig, tensors: Tensors, prefix: str) -> Layer:
    def linear(name: str) -> Matrix:
        """Read a linear layer, with a bias of zeros if none is stored.

        GPT-J's attention has no biases, unless a merged adapter or a quantiser added them.
        """
        stored = tensors.get(f"{prefix}.{name}.bias")
        bias = stored.read() if stored else torch.zeros(config.width, dtype=usual)
        return tensors[f"{prefix}.{name}.weight"].read_matrix(bias)

    usual = tensors[f"{prefix}.mlp.fc_in.bias"].dtype
    return Layer(
        read_norm(tensors, f"{prefix}.ln_1"),
        stacked([*map(linear, ("attn.q_proj", "attn.k_proj", "attn.v_proj", "mlp.fc_in"))]),
        stacked([linear("attn.out_proj"), linear("mlp.fc_out")], dim=1),
    )
