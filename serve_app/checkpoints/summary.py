"""What a checkpoint is and how much memory it needs, from its headers alone."""

from dataclasses import dataclass

from serve_app.checkpoints.formats.stored import dtype_name, main_dtype
from serve_app.checkpoints.layouts.configs import read_config
from serve_app.checkpoints.layouts.detect import find_source, read_source, weights_at_hand
from serve_app.checkpoints.sources.hub import HubFolder
from serve_app.model.config import ModelConfig

CARDS_GB = (16, 24, 80)
WORKING_BYTES = 1_500_000_000
"""An allowance for CUDA itself and a step's activations."""

# Bytes for a value of a matrix, and for one of the embedding or the KV cache.
_PRECISIONS = {"float32": (4, 4), "bfloat16": (2, 2), "float16": (2, 2), "int8": (1, 2)}


@dataclass(frozen=True)
class Summary:
    layout: str
    config: ModelConfig
    dtype: str
    checked: bool
    """False for a hub model that is known only by its config."""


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
    place = find_source(source, revision)
    if isinstance(place, HubFolder) and not training_config and not weights_at_hand(place):
        layout, config, fields = read_config(place)
        declared = fields.get("dtype", fields.get("torch_dtype", "unknown"))
        return Summary(layout, config, str(declared), checked=False)
    weights, _ = read_source(place, training_config)
    dtype = dtype_name(main_dtype(weights.tensors))
    return Summary(weights.layout, weights.config, dtype, checked=True)


def footprints(config: ModelConfig) -> list[Footprint]:
    return [
        Footprint(
            name,
            config.weight_bytes(matrix, other),
            config.context * config.kv_bytes_per_token(other),
        )
        for name, (matrix, other) in _PRECISIONS.items()
    ]
