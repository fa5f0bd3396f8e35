"""Places prepared weights on a device, beside a KV cache sized from the memory that is left."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from serve_app.errors import SettingsError
from serve_app.model.backend import Backend
from serve_app.model.config import BLOCK_SIZE, ModelConfig, blocks_for
from serve_app.model.cpu import cpu_backend
from serve_app.model.executor import Executor, LocalExecutor
from serve_app.model.gptj import GPTJ
from serve_app.model.kv import block_bytes
from serve_app.model.weights import Part
from serve_app.settings.engine import EngineSettings

KV_SHARE = 0.3
"""Of free host memory. The rest is for activations, other replicas and other programs."""

_CGROUP = Path("/sys/fs/cgroup")


def build_executor(
    config: ModelConfig, parts: Iterable[Part], dtype: torch.dtype, settings: EngineSettings
) -> Executor:
    if settings.tensor_parallel * settings.pipeline_parallel > 1:
        raise SettingsError("tensor_parallel and pipeline_parallel need Ray: use gptj serve")
    if settings.device == "cuda":
        if not torch.cuda.is_available():
            raise SettingsError("device is cuda, but torch finds no GPU on this machine")
        from serve_app.model.gpu import gpu_executor

        return gpu_executor(config, parts, dtype, settings)
    if settings.pack_weights:
        check_host_memory(config, dtype, settings)
    backend = cpu_backend(config, dtype, sinks=settings.attention_sinks, pack=settings.pack_weights)
    model = GPTJ(backend, parts)
    executor = LocalExecutor(model, cpu_kv_blocks(backend, config.layers, settings))
    if settings.kv_cache_tokens:
        # A stated size is claimed now: it cannot fail later, and no request pays for page faults.
        executor.kv.zero_()
    return executor


def check_host_memory(config: ModelConfig, dtype: torch.dtype, settings: EngineSettings) -> None:
    needed = config.parameters * (1 if settings.quantize == "int8" else dtype.itemsize)
    if needed > (free := free_host_memory()):
        raise SettingsError(
            f"too little memory: the weights need {needed / 1e9:.1f} GB and {free / 1e9:.1f} GB is "
            "free; try dtype=bfloat16, quantize=int8 or a smaller model"
        )


def cpu_kv_blocks(backend: Backend, layers: int, settings: EngineSettings) -> int:
    """The padding block included."""
    free, size = free_host_memory(), block_bytes(backend, layers)
    one_sequence = blocks_for(backend.config.context)
    if settings.kv_cache_tokens:
        blocks = blocks_for(settings.kv_cache_tokens)
    else:
        useful = settings.max_batch_size * one_sequence
        blocks = max(min(int(free * KV_SHARE) // size, useful), one_sequence)
    if blocks * size > free:
        raise SettingsError(
            f"too little memory: a KV cache of {blocks * BLOCK_SIZE} tokens needs "
            f"{blocks * size / 1e9:.1f} GB and {free / 1e9:.1f} GB is free; lower kv_cache_tokens"
        )
    return blocks + 1


def free_host_memory() -> int:
    """Within a container's limit, which the machine's own figure does not show."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):
        limit = int((_CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, limit - int(used["anon"]) - int(used["shmem"]))
    return max(free, 0)
