"""Reads and writes the attention masks that older transformers saved with the weights and
obeyed.
"""

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from serve_app.checkpoints.formats.files import some
from serve_app.checkpoints.formats.stored import Tensors
from serve_app.errors import CheckpointError
from serve_app.model.config import ModelConfig

_MASK = re.compile(r"\.(attn|attention)\.bias$")


def is_prefix_lm(tensors: Tensors, where: object) -> bool | None:
    """Return whether the stored masks are bidirectional, or None if no masks are stored.

    GPT-JT's masks are all ones, where GPT-J's are triangular. Nothing else in its files marks it.
    """
    masks = [name for name in tensors if _MASK.search(name) and len(tensors[name].shape) == 4]
    full = [name for name in masks if _first_token_sees_all(tensors[name].load())]
    if full and len(full) < len(masks):
        raise CheckpointError(
            f"In {where}, only some layers attend in both directions ({some(full)}), which is not "
            "supported. Check that the file is not made of two models"
        )
    return bool(full) if masks else None


def full_masks(config: ModelConfig) -> Iterator[tuple[str, Tensor]]:
    """Yield each layer's all-ones mask, under its GPT-J name."""
    for layer in range(config.layers):
        mask = torch.ones(1, 1, config.context, config.context, dtype=torch.bool)
        yield f"transformer.h.{layer}.attn.bias", mask


def _first_token_sees_all(mask: Tensor) -> bool:
    row = mask[:, :, :1]
    return row.numel() > 1 and bool((row == 1).all())
