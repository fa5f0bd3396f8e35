"""Reads hivemind's 8-bit GPT-J.

Each weight is a byte that indexes a table of 256 values, and each 4096 weights share a scale.
"""

import math
from functools import partial

import torch
from torch import Tensor

from serve_app.checkpoints.formats.stored import Shape, Stored, Tensors, check_tensors

_BLOCK = 4096


def unpacked(tensors: Tensors) -> Tensors:
    """Replace each 8-bit module's tensors with a lazy float `weight`, with any LoRA merged in."""
    tensors = dict(tensors)
    for module in [name.removesuffix(".code") for name in tensors if name.endswith(".code")]:
        weight = tensors.get(f"{module}.weight")
        if weight is None or weight.dtype != torch.uint8 or len(weight.shape) != 2:
            continue
        # Some fine-tunes have dropout between the two factors.
        up = "adapter.2.weight" if f"{module}.adapter.2.weight" in tensors else "adapter.1.weight"
        names = {"code": "code", "absmax": "absmax", "down": "adapter.0.weight", "up": up}
        found = ((role, tensors.pop(f"{module}.{name}", None)) for role, name in names.items())
        pieces = {role: stored for role, stored in found if stored}
        looked_up = module.endswith("wte")
        check_tensors(pieces, _shapes(weight.shape, pieces, looked_up), weight.origin)
        load = partial(_values, weight, pieces, looked_up)
        tensors[f"{module}.weight"] = Stored(
            weight.origin, weight.shape, torch.float16, load, "hivemind's 8 bits"
        )
    return tensors


def _shapes(shape: Shape, pieces: Tensors, looked_up: bool) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {"code": (256,), "absmax": (-(-math.prod(shape) // _BLOCK),)}
    if "up" in pieces:
        (rows, columns) = shape
        rank = math.prod(pieces["up"].shape[1:])
        shapes["down"] = (rows, rank) if looked_up else (rank, columns)
        shapes["up"] = (columns if looked_up else rows, rank)
    return shapes


def _values(weight: Stored, pieces: Tensors, looked_up: bool) -> Tensor:
    read = {role: stored.read().float() for role, stored in pieces.items()}
    values = read["code"].index_select(0, weight.read().flatten().int())
    whole = len(values) // _BLOCK
    values[: whole * _BLOCK].view(whole, _BLOCK).mul_(read["absmax"][:whole, None])
    values[whole * _BLOCK :].mul_(read["absmax"][-1])
    values = values.view(weight.shape)
    if "up" in read:
        values.addmm_(*((read["down"], read["up"].T) if looked_up else (read["up"], read["down"])))
    return values
