"""What a checkpoint is and how much memory it needs, from its headers alone."""

from dataclasses import dataclass

from serve_app.checkpoints.formats.stored import main_form
from serve_app.checkpoints.layouts.configs import QUANTISED, read_config
from serve_app.checkpoints.layouts.detect import find_source, read_source, weights_at_hand
from serve_app.checkpoints.sources.hub import HubFolder
from serve_app.checkpoints.sources.locating import settled
from serve_app.model.config import ModelConfig
from serve_app.settings.engine import Quantization

CARDS_GB = (6, 8, 16, 24, 80)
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
    """False for a hub model that is known only by its config."""
    prefix_lm: bool = False
    quantized: Quantization | None = None
    """How it is served if no `quantize` is asked for. None unless it is `checked`."""


@dataclass(frozen=True)
class Footprint:
    precision: str
    weight_bytes: int
    sequence_bytes: int

    def sequences(self, card_gb: int) -> int | None:
        """Full-length sequences beside the weights, or None if not even those fit."""
        room = card_gb * 10**9 - WORKING_BYTES - self.weight_bytes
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
