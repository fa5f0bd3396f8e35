"""Converts a model's weights to the dtype and the quantisation that it will run in."""

from dataclasses import replace

import torch
from torch import Tensor

from serve_app.errors import CheckpointError
from serve_app.model.config import ModelConfig
from serve_app.model.quantize import quantize
from serve_app.model.weights import Embedding, Head, Layer, Matrix, Norm, Part
from serve_app.settings.engine import Device, Precision, Quantization

_CAST_AT_ONCE = 2**18


def torch_dtype(precision: Precision) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, precision)
    return dtype


def cast(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Convert a tensor to `dtype`. Raise `CheckpointError` if a value would overflow float16."""
    if dtype == torch.float16 and tensor.dtype != dtype and tensor.numel():
        peak = max(abs(bound.item()) for bound in tensor.aminmax())
        if peak > torch.finfo(dtype).max:
            raise CheckpointError(
                f"{name} holds {peak:.3g}, which overflows float16: use bfloat16 or float32"
            )
    if {tensor.dtype, dtype} != {torch.float16, torch.bfloat16}:
        return tensor.to(dtype).contiguous()
    # torch converts between these two a value at a time, but through float32 it is vectorised.
    result = torch.empty(tensor.shape, dtype=dtype)
    sources, targets = (whole.reshape(-1).split(_CAST_AT_ONCE) for whole in (tensor, result))
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source.float())
    return result


def prepare_part(
    part: Part,
    name: str,
    config: ModelConfig,
    device: Device,
    dtype: torch.dtype,
    scheme: Quantization,
) -> Part:
    """Convert an embedding, a decoder layer or the LM head to the precision that it will run in.

    Matrices are quantised to `scheme`. With "none", quantised matrices stay as they are and float
    matrices are cast to `dtype`. Norms and biases become float32.
    """

    def matrix(source: Matrix, scheme: Quantization = scheme) -> Matrix:
        source = replace(source, bias=source.bias.float())
        if scheme != "none":
            return quantize(source, scheme, config, device)
        if source.scale is not None:
            return source
        return Matrix(cast(source.weight, dtype, name), source.bias)

    if isinstance(part, Embedding):
        table = Matrix(part.weight, torch.zeros(len(part.weight)), part.scale, offset=part.offset)
        table = matrix(table, "int4" if scheme == "int4" else "none")
        return Embedding(table.weight, table.scale, table.offset)
    norm = Norm(part.norm.weight.float(), part.norm.bias.float())
    if isinstance(part, Layer):
        return Layer(norm, matrix(part.expand), matrix(part.contract))
    if part.output is None:
        return Head(norm, None)
    # A GPU's FP8 matmul returns only 16 bits, which is too few for logits.
    return Head(norm, matrix(part.output, "int8" if scheme == "fp8" else scheme))
