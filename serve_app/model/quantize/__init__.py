"""Quantises weight matrices to int8, int4 or FP8, and dequantises them."""

import torch
from torch import Tensor

from serve_app.model.config import ModelConfig
from serve_app.model.quantize import fp8, int4, int8
from serve_app.model.weights import Embedding, Matrix, stacked
from serve_app.settings.engine import Device, Quantization

STORED_AS: dict[Quantization, torch.dtype] = {
    "int8": torch.int8,
    "int4": torch.uint8,
    "fp8": fp8.DTYPE,
}
_VALUES_AT_ONCE = 2**18
"""The weights to process at a time: few enough to stay in the CPU's cache over several passes."""


def quantize(matrix: Matrix, scheme: Quantization, config: ModelConfig, device: Device) -> Matrix:
    """Quantise a matrix to `scheme`, with no calibration.

    A matrix that is already in that scheme is returned unchanged.
    """
    if matrix.weight.dtype == STORED_AS[scheme]:
        return matrix

    def rounded(rows: Matrix) -> Matrix:
        if scheme == "fp8":
            weight, scale = fp8.rounded(rows.weight)
            return Matrix(weight, rows.bias, scale)
        return int4.rounded(rows) if scheme == "int4" else int8.rounded(rows, config, device)

    return stacked([rounded(restored(rows)) for rows in matrix.slices(rows_at_once(matrix))])


def rows_at_once(matrix: Matrix) -> int:
    return max(1, _VALUES_AT_ONCE // matrix.shape[1])


def widened(stored: Matrix | Embedding) -> Tensor:
    """Dequantise a weight to float32, without undoing its Hadamard rotation."""
    if stored.scale is None:
        return stored.weight.float()
    if stored.weight.dtype == torch.uint8:
        return int4.values(stored.weight, stored.scale, stored.offset)
    return stored.weight.float() * stored.scale[:, None]


def restored(matrix: Matrix) -> Matrix:
    """Dequantise a matrix and undo its Hadamard rotation. A float matrix is returned as it is."""
    if matrix.scale is None:
        return matrix
    return Matrix(int8.hadamard(widened(matrix), matrix.rotation), matrix.bias)
