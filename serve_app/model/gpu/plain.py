"""The GPU back end that needs only torch: the fallback, and what the kernels are checked by."""

from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional

from serve_app.model.plain.backend import Backend, Linear
from serve_app.model.weights import Matrix

WIDENED_ROWS = 4096
"""Rows of a 16-bit matrix that are held in float32 at a time, where cuBLAS cannot help."""


@dataclass
class PlainBackend(Backend):
    def describe(self) -> str:
        return "plain torch"

    def linear(self, matrix: Matrix, *, exact_output: bool = False) -> Linear:
        if matrix.rotation:
            raise ValueError("these int8 weights were prepared for a CPU")
        placed = Matrix(
            matrix.weight.to(self.device).contiguous(),
            matrix.bias.to(self.device, torch.float32 if exact_output else self.dtype),
            None if matrix.scale is None else matrix.scale.to(self.device).flatten(),
        )
        return partial(self.multiply, placed)

    def multiply(self, matrix: Matrix, x: Tensor) -> Tensor:
        """The result has the bias's type."""
        weight, x = matrix.weight, x.to(self.dtype)
        if matrix.scale is not None:
            restored = torch.empty_like(weight, dtype=self.dtype)
            weight = torch.mul(weight, matrix.scale[:, None], out=restored)
        if matrix.bias.dtype == self.dtype:
            return functional.linear(x, weight, matrix.bias)
        if self._widens_in_cublas:
            return torch.mm(x, weight.T, out_dtype=torch.float32).add_(matrix.bias)
        x = x.float()
        pieces = [x @ rows.float().T for rows in weight.split(WIDENED_ROWS)]
        return torch.cat(pieces, dim=1).add_(matrix.bias)

    @cached_property
    def _widens_in_cublas(self) -> bool:
        """Whether a 16-bit product can keep its float32 sums. No 16-bit type can hold 63**3."""
        x = torch.full((8, 64), 63, dtype=self.dtype, device=self.device)
        x[:, 0] = 0
        try:
            return bool((torch.mm(x, x.T, out_dtype=torch.float32) == 63**3).all())
        except RuntimeError:
            return False
