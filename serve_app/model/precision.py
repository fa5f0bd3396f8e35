"""Which precision a model runs in, and the conversion of its weights to it."""

import torch
from torch import Tensor

from serve_app.errors import CheckpointError
from serve_app.model.config import ModelConfig
from serve_app.model.quantize import quantize
from serve_app.model.weights import Embedding, Head, Layer, Matrix, Norm, Part
from serve_app.settings.engine import Device, Precision

_CAST_AT_ONCE = 2**18


def torch_dtype(precision: Precision) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, precision)
    return dtype


def cast(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    if dtype == torch.float16 and tensor.dtype != dtype and tensor.numel():
        peak = max(abs(bound.item()) for bound in tensor.aminmax())
        if peak > torch.finfo(dtype).max:
            raise CheckpointError(
                f"{name} holds {peak:.3g}, which overflows float16: use bfloat16 or float32"
            )
    if {tensor.dtype, dtype} != {torch.float16, torch.bfloat16}:
        return tensor.to(dtype).contiguous()
    # torch converts between these a value at a time, but to and from float32 a vector at a time.
    result = torch.empty(tensor.shape, dtype=dtype)
    sources, targets = (whole.reshape(-1).split(_CAST_AT_ONCE) for whole in (tensor, result))
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source.float())
    return result


def prepare_part(
    part: Part, name: str, config: ModelConfig, device: Device, dtype: torch.dtype, int8: bool
) -> Part:
    """Matrices in `dtype` or int8; biases and norms in float32."""

    def matrix(source: Matrix) -> Matrix:
        exact_bias = Matrix(source.weight, source.bias.float())
        if int8:
            return quantize(exact_bias, config, device)
        return Matrix(cast(source.weight, dtype, name), exact_bias.bias)

    if isinstance(part, Embedding):
        return Embedding(cast(part.weight, dtype, name))
    norm = Norm(part.norm.weight.float(), part.norm.bias.float())
    if isinstance(part, Layer):
        return Layer(norm, matrix(part.expand), matrix(part.contract))
    return Head(norm, matrix(part.output))
