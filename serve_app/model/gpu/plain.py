"""The GPU back end in plain torch: the fallback, and the reference for the Triton kernels."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import itemgetter

import torch
from torch import Tensor
from torch.nn import functional

from serve_app.model.plain.backend import Backend, Linear
from serve_app.model.quantize import fp8, widened
from serve_app.model.quantize.int8 import hadamard
from serve_app.model.weights import Matrix

log = logging.getLogger(__name__)

WIDENED_ROWS = 4096
"""The rows of a 16-bit matrix to convert to float32 at a time, if cuBLAS cannot return float32."""
RESTORED_VALUES = 2**25
"""The weights to dequantise at a time.

A whole matrix could take a tenth of a small GPU's memory.
"""
CUBLAS_TILE = 256
"""Outputs are dequantised in multiples of this, since cuBLAS is much slower on ragged sizes."""


@dataclass
class PlainBackend(Backend):
    """The operations of the forward pass on a GPU, in plain torch."""

    def describe(self) -> str:
        return "plain torch"

    def linear(self, matrix: Matrix, *, exact_output: bool = False) -> Linear:
        bias = matrix.bias.to(torch.float32 if exact_output else self.dtype)
        multiply = self._place(replace(matrix, bias=bias))
        if matrix.rotation:  # `gptj convert` writes int8 with the rotation that a CPU needs.
            return lambda x: multiply(hadamard(x.float(), matrix.rotation))
        return multiply

    def _place(self, matrix: Matrix) -> Linear:
        """Put a matrix on the GPU, and return the function that multiplies by it.

        That function's results have the dtype of the matrix's bias.
        """
        return partial(self._multiply, matrix.map(lambda own: own.to(self.device).contiguous()))

    def _multiply(self, matrix: Matrix, x: Tensor) -> Tensor:
        x = x.to(self.dtype)
        if matrix.scale is None:
            return self._product(x, matrix.weight, matrix.bias)
        if matrix.weight.dtype == fp8.DTYPE:
            x = fp8.as_multiplied(x).to(self.dtype)
        return self._restoring_product(x, partial(self._restore, matrix), matrix.bias)

    def _restoring_product(
        self, x: Tensor, restore: Callable[[slice], Tensor], bias: Tensor
    ) -> Tensor:
        """Multiply `x` by a quantised matrix with cuBLAS, dequantising a slice of it at a time.

        `restore` returns the dequantised weights for a slice of the matrix's outputs.
        """
        step = max(RESTORED_VALUES // x.shape[1] // CUBLAS_TILE, 1) * CUBLAS_TILE
        slices = (slice(first, first + step) for first in range(0, len(bias), step))
        pieces = [self._product(x, restore(outputs), bias[outputs]) for outputs in slices]
        return torch.cat(pieces, dim=1) if len(pieces) > 1 else pieces[0]

    def _restore(self, matrix: Matrix, outputs: slice) -> Tensor:
        matrix = matrix.map(itemgetter(outputs))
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
        """Whether cuBLAS can multiply 16-bit matrices into float32 results, with no rounding.

        This is tested with a matmul whose results are 63**3, which no 16-bit float can hold. A
        failure is logged as a warning.
        """
        x = torch.full((8, 64), 63, dtype=self.dtype, device=self.device)
        x[:, 0] = 0
        try:
            if (torch.mm(x, x.T, out_dtype=torch.float32) == 63**3).all():
                return True
            fault = "its sums are rounded"
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            fault = f"{type(error).__name__}: {error}"
        log.warning(
            "cuBLAS's product with float32 results failed its check (%s); "
            "widening the head's weights at every step, which is slow",
            fault,
        )
        return False
