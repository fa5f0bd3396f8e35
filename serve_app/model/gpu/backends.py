"""Builds the GPU's back ends for a model's shape and settings."""

from dataclasses import fields
from typing import TYPE_CHECKING

import torch

from serve_app.errors import SettingsError
from serve_app.model.config import ModelConfig
from serve_app.model.gpu.device import Gpu
from serve_app.model.gpu.plain import PlainBackend
from serve_app.model.gpu.tuning import FIRST_WITH_FP8, Tuning
from serve_app.settings.engine import EngineSettings

if TYPE_CHECKING:
    from serve_app.model.gpu.fused import FusedBackend


def plain_backend(
    gpu: Gpu, config: ModelConfig, dtype: torch.dtype, settings: EngineSettings
) -> PlainBackend:
    """Build the plain torch back end. Raise `SettingsError` for a dtype that the GPU lacks."""
    if dtype == torch.bfloat16 and gpu.capability < (8, 0):
        raise SettingsError(f"dtype: the {gpu.name} has no bfloat16; use dtype=float16")
    if settings.quantize == "fp8" and gpu.capability < FIRST_WITH_FP8:
        raise SettingsError(f"quantize: the {gpu.name} has no FP8; use quantize=int8")
    return PlainBackend(
        config,
        gpu.device,
        dtype,
        settings.attention_sinks,
        settings.tensor_parallel,
        int8_cache=settings.kv_dtype == "int8",
    )


def fused_backend(
    gpu: Gpu, plain: PlainBackend, settings: EngineSettings, tuning: Tuning, *, fp8: bool
) -> "FusedBackend":
    """Build the Triton back end for the same model as `plain`, without checking it.

    With `fp8`, the back end uses the GPU's native FP8 matmul.
    """
    from serve_app.model.gpu.fp8 import Fp8Backend
    from serve_app.model.gpu.fused import FusedBackend

    given = {field.name: getattr(plain, field.name) for field in fields(plain)}
    given |= {"processors": gpu.processors, "tuning": tuning}
    if fp8:
        return Fp8Backend(**given, has_adapters=settings.adapter_slots > 0)
    return FusedBackend(**given)
