"""Matrix products that are faster than `F.linear`."""

import ctypes
from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from serve_app.model.cpu.native import FORMATS, MatrixFields, Scratch, allocate, dense
from serve_app.model.plain.backend import Linear
from serve_app.model.torch_compat import onednn_linear, onednn_pack
from serve_app.model.weights import Matrix


class CompiledProducts:
    """Float32, bfloat16 and int8 products, all with float32 results, that share their scratch."""

    def __init__(self, library: ctypes.CDLL, dtype: torch.dtype, pack: bool) -> None:
        self.library = library
        self.pack = pack
        # A model that needs float32 needs more than 8 bits of its activations, too.
        self.terms = 2 if dtype == torch.float32 else 1
        self.operands = Scratch()
        self.results: defaultdict[int, Scratch] = defaultdict(Scratch)

    def place(self, matrix: Matrix, exact_output: bool) -> Linear:
        if self.pack and not matrix.packed_from:
            matrix = self.packed(matrix)
        return _CompiledLinear(self, matrix, exact_output)

    def packed(self, matrix: Matrix) -> Matrix:
        weight = matrix.weight.contiguous()
        outputs, inputs = weight.shape
        fields = MatrixFields(
            weight=weight.data_ptr(), outputs=outputs, inputs=inputs, format=FORMATS[weight.dtype]
        )
        panels = allocate(self.library.packed_bytes(fields))
        self.library.pack(fields, panels.data_ptr(), torch.get_num_threads())
        return replace(
            matrix, weight=panels.view(weight.dtype)[None], packed_from=(outputs, inputs)
        )

    def describe(self, dtype: torch.dtype) -> str:
        native = self.library.has_dot_instruction(FORMATS[dtype])
        instruction = "VNNI" if dtype == torch.int8 else "AVX512-BF16"
        weights = "packed" if self.pack else "shared"
        return f"compiled {instruction if native else 'vector'} kernel on {weights} weights"


class _CompiledLinear:
    def __init__(self, products: CompiledProducts, matrix: Matrix, keep_results: bool) -> None:
        library = products.library
        self.outputs, self.inputs = matrix.packed_from or matrix.weight.shape
        padding = (0, -self.outputs % library.panel_width())
        self.weight = matrix.weight.contiguous()
        self.bias = functional.pad(matrix.bias.float(), padding)
        self.scale = None if matrix.scale is None else functional.pad(matrix.scale.float(), padding)
        self.fields = MatrixFields(
            weight=self.weight.data_ptr(),
            bias=self.bias.data_ptr(),
            scale=None if self.scale is None else self.scale.data_ptr(),
            outputs=self.outputs,
            inputs=self.inputs,
            format=FORMATS[self.weight.dtype],
            packed=matrix.packed_from is not None,
            rotation=matrix.rotation,
            terms=products.terms,
        )
        self.multiply = library.multiply
        self.row_floats = library.row_bytes(self.fields) // 4
        self.thread_floats = library.thread_bytes() // 4
        self.operands = products.operands
        self.results = None if keep_results else products.results[self.outputs]

    def __call__(self, x: Tensor) -> Tensor:
        x, rows, threads = dense(x, self.inputs), x.shape[0], torch.get_num_threads()
        scratch = self.operands.address(threads * self.thread_floats + rows * self.row_floats)
        result = (self.results or Scratch()).take(rows, self.outputs)
        self.multiply(self.fields, x.data_ptr(), rows, result.data_ptr(), scratch, threads)
        return result


class OneDnnProducts:
    """Products over weights in oneDNN's own order. Results keep their type."""

    def place(self, matrix: Matrix, exact_output: bool) -> Linear:
        dtype = matrix.weight.dtype
        weight, bias = onednn_pack(matrix.weight), matrix.bias.to(dtype)
        return lambda x: onednn_linear(x.to(dtype), weight, bias)

    def describe(self, dtype: torch.dtype) -> str:
        return "oneDNN on packed weights"
