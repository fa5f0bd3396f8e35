"""Rounding a matrix to fewer bits, and restoring it."""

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
"""Few enough to stay in the cache through several passes."""


def quantize(matrix: Matrix, scheme: Quantization, config: ModelConfig, device: Device) -> Matrix:
    """One that is already in that form is left as it is."""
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
    """The weight in float32, and still rotated."""
    if stored.scale is None:
        return stored.weight.float()
    if stored.weight.dtype == torch.uint8:
        return int4.values(stored.weight, stored.scale, stored.offset)
    return stored.weight.float() * stored.scale[:, None]


def restored(matrix: Matrix) -> Matrix:
    """With a plain float weight."""
    if matrix.scale is None:
        return matrix
    return Matrix(int8.hadamard(widened(matrix), matrix.rotation), matrix.bias)
