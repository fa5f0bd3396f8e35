"""The GPU path: Triton kernels and CUDA graphs, each checked at start, with plain torch behind."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from importlib.util import find_spec

import torch

from serve_app.errors import SettingsError
from serve_app.model.adapters.slots import StackedSlots
from serve_app.model.config import BLOCK_SIZE, ModelConfig
from serve_app.model.executor import Executor
from serve_app.model.gptj import GPTJ
from serve_app.model.gpu import memory
from serve_app.model.gpu.checks import check_graphs, check_kernels
from serve_app.model.gpu.device import Gpu
from serve_app.model.gpu.executor import GpuExecutor
from serve_app.model.gpu.graphs import BUCKETS, DecodeGraphs
from serve_app.model.gpu.plain import PlainBackend
from serve_app.model.gpu.tuning import FIRST_WITH_FP8, Tuning, tuning_for
from serve_app.model.plain.backend import Backend
from serve_app.model.weights import Part
from serve_app.settings.engine import EngineSettings

log = logging.getLogger(__name__)


@torch.inference_mode()
def gpu_executor(
    config: ModelConfig,
    parts: Iterable[Part],
    dtype: torch.dtype,
    settings: EngineSettings,
    *,
    assemble: Callable[[Backend, Iterable[Part]], GPTJ] = GPTJ,
    gpu: Gpu | None = None,
) -> Executor:
    """Place a model, or one rank's parts of it, on the current GPU."""
    gpu = gpu or Gpu()
    if dtype == torch.bfloat16 and gpu.capability < (8, 0):
        raise SettingsError(f"dtype: the {gpu.name} has no bfloat16; use dtype=float16")
    if settings.quantize == "fp8" and gpu.capability < FIRST_WITH_FP8:
        raise SettingsError(f"quantize: the {gpu.name} has no FP8; use quantize=int8")
    memory.check_weights_fit(gpu, config, dtype, settings)
    plain = PlainBackend(
        config,
        gpu.device,
        dtype,
        settings.attention_sinks,
        settings.tensor_parallel,
        int8_cache=settings.kv_dtype == "int8",
    )
    try:
        backend = plain if settings.gpu_path == "plain" else _checked_backend(gpu, plain, settings)
        model = assemble(backend, parts)
        if slots := settings.adapter_slots:
            rank = settings.max_adapter_rank or 1
            model.adapters = StackedSlots(backend, len(model.blocks), slots, rank)
        graph_rows = 0 if backend is plain else _graph_rows(settings)
        executor = GpuExecutor(model, memory.kv_blocks(gpu, model, settings, graph_rows))
    except torch.OutOfMemoryError:
        problem = "the weights and the largest step do not fit"
        raise memory.too_little_memory(gpu, settings, problem) from None
    if graph_rows:
        slots = (executor.blocks - 1) * BLOCK_SIZE
        executor.graphs = _checked_graphs(gpu, executor, min(graph_rows, slots))
    return executor


def _checked_backend(gpu: Gpu, plain: PlainBackend, settings: EngineSettings) -> Backend:
    if find_spec("triton") is None:
        log.warning("Triton is not installed, so the GPU runs plain torch, which is much slower")
        return plain
    shape = (plain.config, plain.device, plain.dtype, plain.sinks, plain.shards)
    best = tuning_for(gpu.capability, plain.dtype)
    with_fp8 = (
        replace(best, fp8=True),
        "restoring the FP8 weights for each product, which is slow",
    )
    # Matrix products are the part of Triton most likely to fail on an old card.
    for tuning, otherwise in [
        *[with_fp8] * (settings.quantize == "fp8"),
        (best, "trying the decode kernels alone"),
        (Tuning(), "using plain torch, which is much slower"),
    ]:
        try:
            from serve_app.model.gpu.fused import FusedBackend

            fused = FusedBackend(
                *shape, processors=gpu.processors, tuning=tuning, int8_cache=plain.int8_cache
            )
            check_kernels(fused, plain, settings.quantize)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            _report(gpu, "Triton kernels", error, otherwise, safe_path="plain")
        else:
            return fused
    return plain


def _graph_rows(settings: EngineSettings) -> int:
    # NCCL's watchdog does not see a collective inside a graph, so a lost rank would hang the rest.
    if settings.gpu_path != "graphs" or settings.tensor_parallel > 1:
        return 0
    return min(settings.step_tokens("cuda"), BUCKETS[-1])


def _checked_graphs(gpu: Gpu, executor: GpuExecutor, rows: int) -> DecodeGraphs | None:
    try:
        graphs = DecodeGraphs(executor.model, executor.kv, rows, gpu.capture)
        check_graphs(graphs, executor.model, executor.kv)
    except Exception as error:
        _report(gpu, "CUDA graphs", error, "decoding without them", safe_path="kernels")
        return None
    return graphs


def _report(gpu: Gpu, what: str, error: Exception, otherwise: str, *, safe_path: str) -> None:
    """Warn, unless the failure has broken the CUDA context, which only a new process mends."""
    failure = f"{what} failed their check on the {gpu.name} ({type(error).__name__}: {error})"
    try:
        torch.ones(1, device=gpu.device).item()
    except RuntimeError:
        raise SettingsError(f"{failure}; start again with gpu_path={safe_path}") from error
    log.warning("%s; %s", failure, otherwise)
