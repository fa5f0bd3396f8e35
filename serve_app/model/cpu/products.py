"""CPU matmuls that are faster than `F.linear`: our compiled kernel, and oneDNN's."""

import ctypes
from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from serve_app.model.cpu.native import (
    FORMATS,
    MatrixFields,
    Scratch,
    allocate,
    dense,
    instruction_name,
)
from serve_app.model.plain.backend import Linear
from serve_app.model.torch_compat import onednn_linear, onednn_pack
from serve_app.model.weights import Matrix


class CompiledProducts:
    """Builds the compiled kernel's linear layers, which share scratch memory and return float32."""

    def __init__(
        self, library: ctypes.CDLL, dtype: torch.dtype, pack: bool, threads: int | None = None
    ) -> None:
        self.library = library
        self.threads = threads  # None follows torch's count, which may change.
        self.pack = pack
        # In float32, quantised matmuls take each input as two int8 terms, for more precision.
        self.terms = 2 if dtype == torch.float32 else 1
        self.operands = Scratch()
        self.results: defaultdict[int, Scratch] = defaultdict(Scratch)

    def place(self, matrix: Matrix, exact_output: bool = False) -> Linear:
        if self.pack and not matrix.packed_from:  # The conversion task may have packed it already.
            matrix = self.packed(matrix)
        return CompiledLinear(self, matrix, exact_output)

    def packed(self, matrix: Matrix) -> Matrix:
        """Return a copy of `matrix` in the kernel's layout, which matmul.h describes."""
        matrix = matrix.map(Tensor.contiguous)
        fields = _weight_fields(matrix)
        threads = torch.get_num_threads()
        starts = torch.empty(fields.outputs // self.library.panel_width() + 1, dtype=torch.int64)
        panels = allocate(self.library.packed_bytes(fields, starts.data_ptr(), threads))
        self.library.pack(fields, starts.data_ptr(), panels.data_ptr(), threads)
        weight = panels.view(matrix.weight.dtype)[None]
        if weight.dtype == torch.uint8:  # The groups' scales and offsets are in the panels.
            mark = None if matrix.offset is None else matrix.offset.new_zeros(1)
            return Matrix(weight, matrix.bias, packed_from=matrix.shape, offset=mark)
        return replace(matrix, weight=weight, packed_from=matrix.shape)

    def describe(self, dtype: torch.dtype) -> str:
        weights = "packed" if self.pack else "shared"
        return f"compiled {instruction_name(self.library, dtype)} kernel on {weights} weights"


def _weight_fields(matrix: Matrix) -> MatrixFields:
    outputs, inputs = matrix.shape
    return MatrixFields(
        weight=matrix.weight.data_ptr(),
        group_scales=None if matrix.scale is None else matrix.scale.data_ptr(),
        group_offsets=None if matrix.offset is None else matrix.offset.data_ptr(),
        outputs=outputs,
        inputs=inputs,
        format=FORMATS[matrix.weight.dtype],
        packed=matrix.packed_from is not None,
        rotation=matrix.rotation,
        has_offsets=matrix.offset is not None,
    )


class CompiledLinear:
    """A linear layer that the compiled kernel computes."""

    def __init__(self, products: CompiledProducts, matrix: Matrix, keep_results: bool) -> None:
        library = products.library
        self.outputs, self.inputs = matrix.shape
        self.matrix = matrix.map(Tensor.contiguous)
        self.fields = _weight_fields(self.matrix)
        padding = (0, -self.outputs % library.panel_width())
        self.bias = functional.pad(matrix.bias.float(), padding)
        self.fields.bias = self.bias.data_ptr()
        self.fields.terms = products.terms
        if matrix.scale is not None and matrix.scale.ndim == 1:
            self.scale = functional.pad(matrix.scale.float(), padding)
            self.fields.scale = self.scale.data_ptr()
        self.multiply = library.multiply
        self._operand_bytes = library.operand_bytes
        self.thread_bytes = library.thread_bytes()
        self.operands = products.operands
        self.threads = products.threads
        self.results = None if keep_results else products.results[self.outputs]

    def __call__(self, x: Tensor) -> Tensor:
        x = dense(x, self.inputs)
        rows = x.shape[0]
        threads = self.threads or torch.get_num_threads()
        size = threads * self.thread_bytes + self._operand_bytes(self.fields, rows)
        scratch = self.operands.address(size)
        result = (self.results or Scratch()).take(rows, self.outputs)
        self.multiply(self.fields, x.data_ptr(), rows, result.data_ptr(), scratch, threads)
        return result


def onednn_product(matrix: Matrix) -> Linear:
    """Return a linear layer on weights reordered for oneDNN.

    Its results have the weights' dtype.
    """
    dtype = matrix.weight.dtype
    weight = onednn_pack(matrix.weight)
    bias = matrix.bias.to(dtype)
    return lambda x: onednn_linear(x.to(dtype), weight, bias)
