"""Reads Salesforce's CodeGen, which is GPT-J's block with q, k and v packed in one matrix."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from serve_app.checkpoints.formats.stored import (
    CheckedTensors,
    Stored,
    Tensors,
    as_floats,
    check_tensors,
)
from serve_app.checkpoints.layouts import gptj
from serve_app.checkpoints.layouts.configs import CODEGEN, CODEGEN_GROUPS, Declaration
from serve_app.model.config import ModelConfig
from serve_app.model.weights import Part

_BUFFER = re.compile(r"\.attn\.(causal_mask|bias|masked_bias|embed_positions)$")
_UNPACKED = re.compile(r"\.[qkv]_proj\.")


def read_weights(declared: Declaration, tensors: Tensors, where: object) -> CheckedTensors:
    """Validate CodeGen's tensors. qkv_proj stays packed until fusing, since adapters target it."""
    tensors = {name: stored for name, stored in tensors.items() if not _BUFFER.search(name)}
    tensors = gptj.with_tied_head(declared, tensors)
    config = gptj.with_stored_rows(declared.config, tensors, gptj.EMBEDDING)
    expected = {n: shape for n, shape in gptj.shapes(config).items() if not _UNPACKED.search(n)}
    for layer in range(config.layers):
        expected[f"transformer.h.{layer}.attn.qkv_proj.weight"] = (3 * config.width, config.width)
    check_tensors(tensors, expected, where)
    return CheckedTensors(CODEGEN, config, as_floats(tensors), _fuse)


def qkv_order(config: ModelConfig) -> Tensor:
    """Return the row order that unpacks qkv_proj into q, then k, then v.

    CodeGen splits the attention heads into four groups, and stores q, v and k for each in turn.
    """
    q, v, k = torch.arange(3 * config.width).view(CODEGEN_GROUPS, 3, -1).unbind(1)
    return torch.stack([q, k, v]).flatten()


def _fuse(config: ModelConfig, tensors: Tensors) -> Iterator[Part]:
    unpacked = dict(tensors)
    for name in (name for name in tensors if ".qkv_proj." in name):
        packed = tensors[name]
        for letter, rows in zip("qkv", qkv_order(config).chunk(3), strict=True):
            unpacked[name.replace("qkv", letter)] = replace(
                packed, load=partial(_rows, packed, rows)
            )
    return gptj.fuse(config, unpacked)


def _rows(packed: Stored, rows: Tensor) -> Tensor:
    return packed.load()[rows]
