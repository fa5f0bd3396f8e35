"""FP8 (e4m3) weights and activations, each with one scale a row."""

import torch
from torch import Tensor

DTYPE = torch.float8_e4m3fn
LARGEST = 448.0
SMALLEST_PEAK = 1e-20


def rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    rows = rows.float()
    scale = rows.abs().amax(1).clamp_(min=SMALLEST_PEAK) / LARGEST
    return (rows / scale[:, None]).clamp_(-LARGEST, LARGEST).to(DTYPE), scale


def as_multiplied(x: Tensor) -> Tensor:
    """Float32 activations with the error that a card's product would give them."""
    values, scale = rounded(x)
    return values.float() * scale[:, None]
