"""Which precision a model runs in, and the conversion of its weights to it."""

import torch
from torch import Tensor

from serve_app.errors import CheckpointError
from serve_app.model.config import ModelConfig
from serve_app.model.quantize import quantize
from serve_app.model.weights import Embedding, Head, Layer, Matrix, Norm, Part
from serve_app.settings.engine import Device, EngineSettings, Precision

WIDEST_SENSITIVE_MODEL = 1024
"""Models up to pythia-410m's width lose accuracy in 16 bits, and are small enough without."""


def choose_precision(settings: EngineSettings, config: ModelConfig, device: Device) -> Precision:
    if settings.dtype != "auto":
        return settings.dtype
    if config.width <= WIDEST_SENSITIVE_MODEL:
        return "float32"
    # Weights are prepared before any card is seen, and a T4 has no bfloat16.
    return "float16" if device == "cuda" else "bfloat16"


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
    return tensor.to(dtype).contiguous()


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
