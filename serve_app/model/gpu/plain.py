"""The GPU back end that needs only torch: the fallback, and what the kernels are checked by."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional

from serve_app.model.plain.backend import Backend, Linear
from serve_app.model.quantize import fp8, widened
from serve_app.model.quantize.int8 import hadamard
from serve_app.model.weights import Matrix

WIDENED_ROWS = 4096
"""Rows of a 16-bit matrix that are held in float32 at a time, where cuBLAS cannot help."""
RESTORED_VALUES = 2**25
"""Of a quantised matrix, at a time. A whole one could take a tenth of a small card."""


@dataclass
class PlainBackend(Backend):
    """The operations of the forward pass on a GPU, in plain torch."""

    def describe(self) -> str:
        return "plain torch"

    def linear(self, matrix: Matrix, *, exact_output: bool = False) -> Linear:
        bias = matrix.bias.to(torch.float32 if exact_output else self.dtype)
        placed = replace(matrix, bias=bias).map(lambda own: own.to(self.device).contiguous())
        if matrix.rotation:  # `gptj convert` writes int8 as a CPU needs it.
            return lambda x: self.multiply(placed, hadamard(x.float(), matrix.rotation))
        return partial(self.multiply, placed)

    def multiply(self, matrix: Matrix, x: Tensor) -> Tensor:
        """The result has the bias's type."""
        x = x.to(self.dtype)
        if matrix.scale is None:
            return self._product(x, matrix.weight, matrix.bias)
        if matrix.weight.dtype == fp8.DTYPE:
            x = fp8.as_multiplied(x).to(self.dtype)
        slices = matrix.slices(max(RESTORED_VALUES // x.shape[1], 1))
        return torch.cat([self._product(x, self.restore(own), own.bias) for own in slices], dim=1)

    def restore(self, matrix: Matrix) -> Tensor:
        if matrix.weight.dtype != torch.int8 or matrix.scale is None:
            return widened(matrix).to(self.dtype)
        restored = torch.empty_like(matrix.weight, dtype=self.dtype)
        return torch.mul(matrix.weight, matrix.scale[:, None], out=restored)

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if bias.dtype == self.dtype:
            return functional.linear(x, weight, bias)
        if self._widens_in_cublas:
            return torch.mm(x, weight.T, out_dtype=torch.float32).add_(bias)
        x = x.float()
        pieces = [x @ rows.float().T for rows in weight.split(WIDENED_ROWS)]
        return torch.cat(pieces, dim=1).add_(bias)

    @cached_property
    def _widens_in_cublas(self) -> bool:
        """Whether a 16-bit product can keep its float32 sums. No 16-bit type can hold 63**3."""
        x = torch.full((8, 64), 63, dtype=self.dtype, device=self.device)
        x[:, 0] = 0
        try:
            return bool((torch.mm(x, x.T, out_dtype=torch.float32) == 63**3).all())
        except RuntimeError:
            return False
