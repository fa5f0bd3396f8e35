"""Builds a model runner: loads the weights on a device, and gives the KV cache the spare memory."""

import logging
from collections.abc import Callable, Iterable

import torch

from serve_app.model.config import ModelConfig
from serve_app.model.cpu.adapters import cpu_slots
from serve_app.model.cpu.backend import cpu_backend
from serve_app.model.gptj import GPTJ
from serve_app.model.kv import block_bytes
from serve_app.model.machine import host_memory
from serve_app.model.plain.backend import Backend
from serve_app.model.runner import LocalRunner, ModelRunner
from serve_app.model.weights import Part
from serve_app.settings.engine import EngineSettings

logger = logging.getLogger(__name__)


def build_runner(
    config: ModelConfig,
    parts: Iterable[Part],
    dtype: torch.dtype,
    settings: EngineSettings,
    *,
    replicas_here: int = 1,
    assemble: Callable[[Backend, Iterable[Part]], GPTJ] = GPTJ,
) -> ModelRunner:
    """Build the model runner for a whole model, or for one rank's share of a parallel model.

    `parts` are the weights: the embedding, the decoder layers and the LM head. `replicas_here` is
    the most replicas that may share this machine's memory.
    """
    if settings.device == "cuda":
        from serve_app.model.gpu import gpu_runner

        return gpu_runner(config, parts, dtype, settings, assemble=assemble)
    shards = settings.tensor_parallel
    pack = settings.pack_weights
    if pack or shards > 1:
        needed = config.weight_bytes(dtype.itemsize, settings.quantize) // settings.ranks
        host_memory.check_weights_fit(needed, host_memory.free_host_memory())
    if settings.quantize == "fp8":
        logger.warning("A CPU only simulates quantize=fp8, which is slow: use int8")
    backend = cpu_backend(
        config,
        dtype,
        sinks=settings.attention_sinks,
        shards=shards,
        pack=pack,
        int8_cache=settings.kv_dtype == "int8",
    )
    model = assemble(backend, parts)
    model.adapters = cpu_slots(backend)
    size = block_bytes(backend, len(model.blocks))
    tenants = replicas_here * settings.ranks
    runner = LocalRunner(model, host_memory.kv_blocks(config, size, settings, tenants))
    if settings.kv_cache_tokens:
        # Touch every page now, so that memory cannot run out later and no request pays for faults.
        runner.kv.zero_()
    return runner
