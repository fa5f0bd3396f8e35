"""Packs weights ahead of loading, so that a machine's replicas can compute from one copy."""

from dataclasses import replace
from typing import Any

import torch

from serve_app.model.config import ModelConfig
from serve_app.model.cpu import cpu_backend
from serve_app.model.cpu.products import CompiledProducts
from serve_app.model.weights import Matrix, Part


def packer(config: ModelConfig, dtype: torch.dtype, int8: bool) -> CompiledProducts | None:
    """None where replicas would use other products, whose order only their own process knows."""
    products = cpu_backend(config, dtype, sinks=0).products(torch.int8 if int8 else dtype)
    return products if isinstance(products, CompiledProducts) else None


def pack_part(part: Part, products: CompiledProducts) -> Part:
    matrices = {name: value for name, value in vars(part).items() if isinstance(value, Matrix)}
    packed: dict[str, Any] = {name: products.packed(matrix) for name, matrix in matrices.items()}
    return replace(part, **packed)
