"""Random tensors and matrices at a model's shapes, for checking and timing the kernels."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from serve_app.model.config import INT4_GROUP
from serve_app.model.plain.backend import Backend
from serve_app.model.quantize import STORED_AS
from serve_app.model.weights import Matrix
from serve_app.settings.engine import Quantization


class Noise:
    """A source of repeatable random tensors that leaves torch's global generator alone."""

    def __init__(self, device: torch.device) -> None:
        self.generator = torch.Generator(device).manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.generator.device)


class MatrixShape(NamedTuple):
    scheme: Quantization
    outputs: int
    inputs: int
    is_head: bool = False


def matrix_shapes(backend: Backend, scheme: Quantization) -> list[MatrixShape]:
    """Return the shapes of the model's three kinds of weight matrix.

    They are the fused QKV and fc_in, the fused out_proj and fc_out, and the LM head.
    """
    config = backend.config
    attended = backend.heads * config.head_size
    head: Quantization = "int8" if scheme == "fp8" else scheme
    return [
        MatrixShape(scheme, 3 * attended + backend.inner, config.width),
        MatrixShape(scheme, config.width, attended + backend.inner),
        MatrixShape(head, config.vocab_size, config.width, is_head=True),
    ]


def random_matrices(shape: MatrixShape, noise: Noise) -> list[Matrix]:
    """Return a list of random quantised matrices of this shape, one for each kernel variant.

    int8 and FP8 have one matrix. int4 has two: without group offsets, and with them.
    """
    scheme, outputs, inputs, _ = shape
    bias = noise(outputs)
    size = inputs**-0.5
    stored = inputs // 2 if scheme == "int4" else inputs
    weight = torch.empty(outputs, stored, dtype=torch.int8, device=bias.device)
    weight.random_(-128, 128, generator=noise.generator)
    if scheme == "int4":
        scale, offset = (noise(2, outputs, inputs // INT4_GROUP) * size / 4).half()
        plain = Matrix(weight.view(torch.uint8), bias, scale)
        return [plain, replace(plain, offset=offset)]
    scale = (noise(outputs).abs() + 0.5) * size / 64
    return [Matrix(weight.to(STORED_AS[scheme]), bias, scale)]
