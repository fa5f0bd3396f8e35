"""The shape of a GPT-J model, and the check that the engine's settings fit that shape."""

import math
from dataclasses import dataclass
from typing import Literal

from serve_app.errors import SettingsError
from serve_app.settings.engine import EngineSettings, Quantization

BLOCK_SIZE = 16
"""The number of tokens in one block of the KV cache."""

PADDING_BLOCK = 0
"""A KV block that no sequence owns.

It fills unused block table entries, and padding rows write to it.
"""

INT4_GROUP = 32
"""The number of consecutive int4 weights in a row that share a scale."""

QUANTISED_BYTES: dict[Quantization, float] = {"int8": 1, "fp8": 1, "int4": 0.5 + 2 / INT4_GROUP}
KV_SCALE_BYTES = 4
"""The size of the float32 scale in an int8 cache, for each attention head's key or value."""

PREFIX_CACHE_BYTES = 1200
"""The most host memory that the prefix cache takes for each token: its key, and its score."""

ROTARY_BASE = 10000

MAX_POSITIONS = 32768
"""The longest that a sequence may grow with a sliding attention window."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    width: int
    layers: int
    heads: int
    inner: int
    rotary_dim: int
    context: int
    eos_token_id: int
    activation: Literal["gelu_tanh", "gelu"] = "gelu_tanh"
    norm_eps: float = 1e-5
    has_lm_head: bool = True
    """False for an embedding model or a classifier, which therefore cannot generate."""

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def parameters(self) -> int:
        """The number of parameters in a standard GPT-J checkpoint of this shape.

        Biases for q, k and v are not counted, since GPT-J has none.
        """
        matrices = 4 * self.width**2 + 2 * self.width * self.inner
        layer = matrices + self.inner + 3 * self.width
        lm_head = self.vocab_size * (self.width + 1) if self.has_lm_head else 0
        return self.vocab_size * self.width + self.layers * layer + 2 * self.width + lm_head

    def weight_bytes(self, value_bytes: int, quantize: Quantization) -> int:
        embedding = self.vocab_size * self.width
        matrices = QUANTISED_BYTES.get(quantize, value_bytes)
        looked_up = matrices if quantize == "int4" else value_bytes
        return int((self.parameters - embedding) * matrices + embedding * looked_up)

    def kv_bytes_per_token(self, bytes_per_value: int) -> int:
        scales = self.heads * KV_SCALE_BYTES if bytes_per_value == 1 else 0
        return 2 * self.layers * (self.width * bytes_per_value + scales)


GPTJ_6B = ModelConfig(
    vocab_size=50400,
    width=4096,
    layers=28,
    heads=16,
    inner=16384,
    rotary_dim=64,
    context=2048,
    eos_token_id=50256,
)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def check_fit(config: ModelConfig, settings: EngineSettings) -> None:
    """Raise `SettingsError` if the parallelism, quantisation or window does not fit the model."""
    shards = settings.tensor_parallel
    stages = settings.pipeline_parallel
    most = math.gcd(config.heads, config.inner)
    possible = [n for n in range(1, most + 1) if most % n == 0]
    if shards not in possible:
        raise SettingsError(
            f"tensor_parallel: {shards} does not divide this model's {config.heads} heads and "
            f"{config.inner} MLP units; use one of {', '.join(map(str, possible))}"
        )
    if (
        settings.quantize == "int4"
        and (config.width // shards | config.inner // shards) % INT4_GROUP
    ):
        raise SettingsError(
            f"quantize: int4 needs multiples of {INT4_GROUP}, but each rank would have a width of "
            f"{config.width // shards} and {config.inner // shards} MLP units; use int8"
        )
    if stages > config.layers:
        raise SettingsError(
            f"pipeline_parallel: {stages} is more than this model's {config.layers} layers"
        )
    if (settings.attention_window or 0) > config.context:
        raise SettingsError(
            f"attention_window: must be at most {config.context}, not {settings.attention_window}"
        )
