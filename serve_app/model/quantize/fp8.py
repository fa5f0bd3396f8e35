"""FP8 (e4m3) quantisation of weights and activations, with one scale for each row."""

import torch
from torch import Tensor

DTYPE = torch.float8_e4m3fn
LARGEST = 448.0
SMALLEST_PEAK = 1e-20


def rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise each row to FP8. Return the values and the rows' scales."""
    rows = rows.float()
    scale = rows.abs().amax(1).clamp_(min=SMALLEST_PEAK) / LARGEST
    return (rows / scale[:, None]).clamp_(-LARGEST, LARGEST).to(DTYPE), scale


def as_multiplied(x: Tensor) -> Tensor:
    """Round activations to FP8 and back to float32, as a GPU's FP8 matmul would see them."""
    values, scale = rounded(x)
    return values.float() * scale[:, None]
