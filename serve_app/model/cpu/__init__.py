"""The fastest back end that works on this processor."""

import torch

from serve_app.model.backend import Backend
from serve_app.model.config import ModelConfig


def cpu_backend(
    config: ModelConfig, dtype: torch.dtype, *, sinks: int, shards: int = 1, pack: bool = True
) -> Backend:
    return Backend(config, torch.device("cpu"), dtype, sinks, shards)
