"""Measures the host's free memory, and sizes a CPU engine's KV cache from it."""

from contextlib import suppress
from pathlib import Path

import psutil

from serve_app.errors import SettingsError
from serve_app.model.config import BLOCK_SIZE, PREFIX_CACHE_BYTES, ModelConfig, blocks_for
from serve_app.settings.engine import USUAL_BATCH_SIZE, EngineSettings

KV_SHARE = 0.3
"""The fraction of free memory that all the KV caches on a machine may take together."""

_CGROUP = Path("/sys/fs/cgroup")


def check_weights_fit(needed: int, free: int) -> None:
    if needed > free:
        raise SettingsError(
            f"too little memory: the weights need {needed / 1e9:.1f} GB and {free / 1e9:.1f} GB is "
            "free; try dtype=bfloat16, quantize=int8, quantize=int4 or a smaller model"
        )


def kv_blocks(config: ModelConfig, block_bytes: int, settings: EngineSettings, tenants: int) -> int:
    """Return the number of blocks for one KV cache, including the padding block.

    The memory is divided among `tenants` caches, the most that this machine may come to hold. A
    cache takes pages only as it fills, so free memory does not show what other caches will take.
    """
    free = free_host_memory()
    block_bytes += BLOCK_SIZE * PREFIX_CACHE_BYTES
    one_sequence = blocks_for(config.context)
    if settings.kv_cache_tokens:
        blocks = blocks_for(settings.kv_cache_tokens)
    else:
        share = int(free * KV_SHARE) // tenants // block_bytes
        full_batch = (settings.max_batch_size or USUAL_BATCH_SIZE) * one_sequence
        blocks = max(min(share, full_batch), one_sequence)
    if blocks * block_bytes > free:
        raise SettingsError(
            f"too little memory: a KV cache of {blocks * BLOCK_SIZE} tokens needs "
            f"{blocks * block_bytes / 1e9:.1f} GB and {free / 1e9:.1f} GB is free; "
            "lower kv_cache_tokens"
        )
    return blocks + 1


def free_host_memory() -> int:
    """Return the free memory in bytes, capped by the container's cgroup limit if there is one."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):
        limit = int((_CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, limit - int(used["anon"]) - int(used["shmem"]))
    return max(free, 0)
