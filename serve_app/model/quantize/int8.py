"""int8 weight quantisation, which needs no calibration data."""

import math
from functools import cache

import torch
from torch import Tensor

from serve_app.model.config import ModelConfig
from serve_app.model.weights import Matrix
from serve_app.settings.engine import Device

WIDEST_ROTATION = 128
_LIMIT = 127


def rounded(matrix: Matrix, config: ModelConfig, device: Device) -> Matrix:
    """Quantise a matrix to int8, with one scale for each row.

    A CPU quantises the activations too, and their outliers would take the precision from all other
    values. So for a CPU, weights and activations both get a Hadamard rotation, which spreads the
    outliers and leaves the matmul's result unchanged.
    """
    group = rotation(matrix.weight.shape[1], config) if device == "cpu" else 0
    values = hadamard(matrix.weight.float(), group)
    largest = values.abs().amax(1)
    scale = torch.where(largest > 0, largest / _LIMIT, 1.0)
    return Matrix((values / scale[:, None]).round_().to(torch.int8), matrix.bias, scale, group)


def hadamard(values: Tensor, group: int) -> Tensor:
    """Apply the normalised Hadamard transform, its own inverse, to each `group` float32 columns."""
    if not group:
        return values
    return (values.reshape(-1, group) @ _hadamard_matrix(group, values.device)).view(values.shape)


def rotation(columns: int, config: ModelConfig) -> int:
    """Return the width of the Hadamard groups for a matrix with this many inputs, or 0 for none."""
    group = math.gcd(WIDEST_ROTATION, columns)
    if columns != config.width:
        # Tensor parallelism cuts these columns between attention heads, and no group may straddle a
        # cut.
        finest_mlp_cut = config.inner // math.gcd(config.inner, config.heads)
        group = math.gcd(group, config.head_size, finest_mlp_cut)
    return group if group > 1 else 0


@cache
def _hadamard_matrix(size: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix / math.sqrt(size)).to(device)
