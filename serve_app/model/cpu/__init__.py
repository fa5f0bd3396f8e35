"""The fastest back end that works on this processor."""

import logging

import torch

from serve_app.model.config import ModelConfig
from serve_app.model.cpu import native, probes
from serve_app.model.cpu.backend import CompiledBackend, CpuBackend
from serve_app.model.cpu.compiler import BuildError

logger = logging.getLogger(__name__)


def cpu_backend(
    config: ModelConfig,
    dtype: torch.dtype,
    *,
    sinks: int,
    shards: int = 1,
    pack: bool = True,
    int8_cache: bool = False,
) -> CpuBackend:
    """Without `pack`, the weights that it is given are used where they lie."""
    common = (config, torch.device("cpu"), dtype, sinks, shards, pack)
    try:
        library = native.kernels()
    except BuildError as error:
        logger.warning("Running on slower CPU paths. The fast ones need GCC or Clang: %s", error)
        return CpuBackend(*common, int8_cache=int8_cache)
    whole_vectors = not (config.head_size | config.inner // shards) % native.WIDEST_VECTOR
    if whole_vectors and config.head_size <= native.MOST_HEAD_SIZE:
        backend = CompiledBackend(*common, library, int8_cache=int8_cache)
        if not (fault := probes.between_products_fault(backend)):
            return backend
        logger.warning("Not using the compiled attention kernel: %s", fault)
    return CpuBackend(*common, library, int8_cache=int8_cache)
