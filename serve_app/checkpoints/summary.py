"""Summarises a checkpoint and its memory needs from its headers, for `gptj inspect`."""

from dataclasses import dataclass

from serve_app.checkpoints.formats.stored import main_form
from serve_app.checkpoints.layouts.configs import QUANTISED, read_config
from serve_app.checkpoints.layouts.detect import find_source, read_source, weights_at_hand
from serve_app.checkpoints.sources.hub import HubFolder
from serve_app.checkpoints.sources.locating import settled
from serve_app.model.config import ModelConfig
from serve_app.settings.engine import Quantization

GPU_SIZES_GB = (6, 8, 16, 24, 80)
WORKING_BYTES = 1_500_000_000
"""An allowance for CUDA itself and a step's activations."""

# The bytes of an unquantised value, the weights' scheme, and the bytes of a value in the KV cache.
_PRECISIONS: dict[str, tuple[int, Quantization, int]] = {
    "float32": (4, "none", 4),
    "bfloat16": (2, "none", 2),
    "float16": (2, "none", 2),
    "int8": (2, "int8", 2),
    "fp8": (2, "fp8", 2),
    "int4": (2, "int4", 2),
    "int8, KV int8": (2, "int8", 1),
    "int4, KV int8": (2, "int4", 1),
}


@dataclass(frozen=True)
class Summary:
    layout: str
    config: ModelConfig
    dtype: str
    checked: bool
    """Whether the tensors were checked. False for a hub model whose weights are not downloaded."""
    prefix_lm: bool = False
    quantized: Quantization | None = None
    """The quantisation that is served when `quantize` is not set. None unless `checked`."""


@dataclass(frozen=True)
class Footprint:
    """The bytes of a model's weights, and of one full sequence's KV cache, at one precision."""

    precision: str
    weight_bytes: int
    sequence_bytes: int

    def sequences(self, gpu_gb: int) -> int | None:
        """Return how many full sequences fit on a GPU, or None if the weights do not fit."""
        room = gpu_gb * 10**9 - WORKING_BYTES - self.weight_bytes
        return room // self.sequence_bytes if room >= 0 else None


def summarise(source: str, revision: str | None, training_config: str | None) -> Summary:
    place = find_source(settled(source), revision)
    hub = place if isinstance(place, HubFolder) and not training_config else None
    if hub and not weights_at_hand(hub) and hub.find("config.json"):
        layout, config, fields, quantized, gptq = read_config(hub)
        declared = "GPTQ" if gptq else fields.get("dtype", fields.get("torch_dtype", "unknown"))
        dtype = quantized if layout == QUANTISED else str(declared)
        return Summary(layout, config, dtype, checked=False)
    weights, _ = read_source(place, training_config)
    dtype = weights.quantized if weights.layout == QUANTISED else main_form(weights.tensors)
    return Summary(
        weights.layout,
        weights.config,
        dtype,
        checked=True,
        prefix_lm=bool(weights.prefix_lm),
        quantized=weights.quantized,
    )


def footprints(config: ModelConfig) -> list[Footprint]:
    return [
        Footprint(
            name,
            config.weight_bytes(value, scheme),
            config.context * config.kv_bytes_per_token(cached),
        )
        for name, (value, scheme, cached) in _PRECISIONS.items()
    ]
