"""All there is to know about a prepared model apart from its weights."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from serve_app.model.config import ModelConfig
from serve_app.settings.engine import Device, EngineSettings, Precision


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    name: str
    config: ModelConfig
    device: Device
    dtype: Precision
    settings: EngineSettings
    tokenizer_json: str = field(repr=False)
    soft_prompts: dict[str, NDArray[np.float32]] = field(default_factory=dict, repr=False)
    """[tokens, width] by name. A prompt's task number is its place in this order."""
