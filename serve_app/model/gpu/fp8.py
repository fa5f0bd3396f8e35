"""The back end for GPUs with a native FP8 matmul. Importing it needs Triton."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from serve_app.model.gpu.fused import FusedBackend, ProductInput
from serve_app.model.plain.backend import Linear
from serve_app.model.quantize import fp8
from serve_app.model.weights import Matrix

PRODUCT_DTYPE = torch.bfloat16
"""The only output dtype that every GPU and torch release supports with row-wise scales."""


@dataclass(kw_only=True)
class Fp8Backend(FusedBackend):
    """The Triton back end whose decoder layers multiply FP8 activations by FP8 weights.

    Activations are quantised inside the LayerNorm and GELU kernels that produce them, and the bias
    is added inside the matmul, so neither needs a launch of its own. Each token has its own scale,
    so no request's rounding depends on another request.
    """

    has_adapters: bool = False
    """Whether LoRA is on. LoRA reads the unquantised inputs, so the kernels must write them too."""

    @property
    def product_dtype(self) -> torch.dtype:
        return PRODUCT_DTYPE

    def describe(self) -> str:
        return f"{super().describe()}, FP8 products"

    def new_input(self, rows: int, width: int) -> ProductInput:
        out = super().new_input(rows, width).out
        rounded = torch.empty_like(out, dtype=fp8.DTYPE)
        scales = out.new_empty(rows, 1, dtype=torch.float32)
        return ProductInput(out, self.has_adapters, rounded, scales)

    def as_input(self, x: Tensor) -> ProductInput:
        rounded, scales = fp8.rounded(x)
        return ProductInput(x, self.has_adapters, rounded, scales[:, None])

    def unrounded(self, activations: ProductInput) -> Tensor:
        return activations.out

    def linear(self, matrix: Matrix, *, exact_output: bool = False) -> Linear:
        if matrix.weight.dtype != fp8.DTYPE:  # The LM head is int8.
            return super().linear(matrix, exact_output=exact_output)
        assert matrix.scale is not None
        return partial(
            _scaled_product,
            weight=matrix.weight.to(self.device).contiguous().T,
            scale=matrix.scale.to(self.device).contiguous()[None],
            bias=matrix.bias.to(self.device, PRODUCT_DTYPE),
        )


def _scaled_product(x: ProductInput, weight: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    assert x.rounded is not None and x.scales is not None
    by_row = functional.ScalingType.RowWise
    return functional.scaled_mm(
        x.rounded, weight, x.scales, by_row, scale, by_row, bias=bias, output_dtype=PRODUCT_DTYPE
    )
