"""The draft model for speculative decoding: its weights, and the runner that holds them."""

from dataclasses import dataclass, replace

import torch

from serve_app.model.build import build_runner
from serve_app.model.config import ModelConfig
from serve_app.model.gpt_neo import IDLE_UNITS, GPTNeo
from serve_app.model.gptj import GPTJ
from serve_app.model.runner import ModelRunner
from serve_app.model.weights import Matrix, Part
from serve_app.settings.engine import Device, EngineSettings

DRAFT_CONTEXT = 256
"""The number of a sequence's latest tokens that a draft model reads. This bounds its cost."""
DRAFT_SEQUENCES: dict[Device, int] = {"cpu": 3, "cuda": 16}
"""The most sequences to draft for at once. A larger batch has little spare compute for drafts."""


@dataclass(frozen=True)
class DraftWeights:
    """A draft model's weights, prepared for a device. `config.context` is at most DRAFT_CONTEXT."""

    name: str
    config: ModelConfig
    device: Device
    parts: tuple[Part, ...]
    is_gpt_neo: bool

    @property
    def bytes_read(self) -> int:
        """The bytes of weight matrices that one step of the draft model reads."""
        fields = (value for part in self.parts for value in vars(part).values())
        return sum(value.weight.nbytes for value in fields if isinstance(value, Matrix))


def draft_dtype(device: Device) -> torch.dtype:
    """Return the dtype of a draft model's activations. Small models lose accuracy in bfloat16."""
    return torch.float16 if device == "cuda" else torch.float32


def draft_runner(weights: DraftWeights, target: EngineSettings) -> ModelRunner:
    """Build a draft model's runner, with a KV cache of DRAFT_CONTEXT tokens for each sequence."""
    sequences = DRAFT_SEQUENCES[weights.device]
    settings = EngineSettings(
        device=weights.device,
        gpu_path=target.gpu_path,
        quantize="int8" if weights.device == "cpu" else "none",
        kv_cache_tokens=sequences * DRAFT_CONTEXT,
        max_batch_size=sequences,
        # This only sizes the largest CUDA graph. A step may have more tokens.
        max_step_tokens=max(2 * sequences, 16),
        attention_sinks=0,
    )
    config = replace(weights.config, inner=IDLE_UNITS) if weights.is_gpt_neo else weights.config
    assemble = GPTNeo if weights.is_gpt_neo else GPTJ
    return build_runner(
        config, weights.parts, draft_dtype(weights.device), settings, assemble=assemble
    )
