"""Packs weights for the CPU kernels before loading, so that a machine's replicas share one copy."""

from dataclasses import replace
from typing import Any

import torch

from serve_app.model.config import ModelConfig
from serve_app.model.cpu.backend import COMPILED_WEIGHTS, CompiledBackend, cpu_backend
from serve_app.model.cpu.products import CompiledProducts
from serve_app.model.quantize import STORED_AS
from serve_app.model.weights import Matrix, Part
from serve_app.settings.engine import Quantization


def packer(
    config: ModelConfig, dtype: torch.dtype, scheme: Quantization
) -> CompiledProducts | None:
    """Return the `CompiledProducts` that reorders this model's weights for the CPU kernels.

    Returns None if replicas would use torch or oneDNN, whose packed weights cannot be shared
    between processes.
    """
    backend = cpu_backend(config, dtype, sinks=0)
    if isinstance(backend, CompiledBackend) and STORED_AS.get(scheme, dtype) in COMPILED_WEIGHTS:
        return backend.products
    return None


def pack_part(part: Part, products: CompiledProducts) -> Part:
    packed: dict[str, Any] = {
        name: products.packed(value)
        for name, value in vars(part).items()
        if isinstance(value, Matrix)
    }
    return replace(part, **packed)
