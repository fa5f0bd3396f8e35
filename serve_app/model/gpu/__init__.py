"""The GPU path: Triton kernels and CUDA graphs, each checked at start, with plain torch behind."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import fields
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch

from serve_app.errors import SettingsError
from serve_app.model.adapters.slots import StackedSlots
from serve_app.model.config import ModelConfig
from serve_app.model.gptj import GPTJ
from serve_app.model.gpu import memory
from serve_app.model.gpu.checks import check_graphs, check_kernels
from serve_app.model.gpu.device import Gpu
from serve_app.model.gpu.graphs import DecodeGraphs
from serve_app.model.gpu.plain import PlainBackend
from serve_app.model.gpu.runner import GpuRunner
from serve_app.model.gpu.tuning import FIRST_WITH_FP8, Tuning, tuning_for
from serve_app.model.plain.backend import Backend
from serve_app.model.weights import Part
from serve_app.settings.engine import EngineSettings

if TYPE_CHECKING:
    from serve_app.model.gpu.fused import FusedBackend

log = logging.getLogger(__name__)

_WHAT_COMES_NEXT = {
    "fp8": "restoring the FP8 weights for each product, which is slow",
    # Matrix products are the part of Triton most likely to fail on an old card.
    "all": "trying the decode kernels alone",
    "decode": "using plain torch, which is much slower",
}
"""The sets of kernels, fastest first, and what is said when one fails."""


@torch.inference_mode()
def gpu_runner(
    config: ModelConfig,
    parts: Iterable[Part],
    dtype: torch.dtype,
    settings: EngineSettings,
    *,
    assemble: Callable[[Backend, Iterable[Part]], GPTJ] = GPTJ,
) -> GpuRunner:
    """Place a model, or one rank's parts of it, on the current GPU."""
    gpu = Gpu()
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
        # NCCL's watchdog does not see a collective inside a graph, so a lost rank would hang all.
        with_graphs = (
            backend is not plain and settings.gpu_path == "graphs" and settings.tensor_parallel == 1
        )
        budget = memory.divide_memory(gpu, model, settings, with_graphs=with_graphs)
        runner = GpuRunner(model, budget.blocks)
    except torch.OutOfMemoryError:
        problem = "the weights and the largest step do not fit"
        raise memory.too_little_memory(gpu, settings, problem) from None
    runner.default_batch_size = budget.batch_size
    if with_graphs:
        runner.graphs = _checked_graphs(gpu, runner, budget.graph_rows)
    return runner


def _checked_backend(gpu: Gpu, plain: PlainBackend, settings: EngineSettings) -> Backend:
    if find_spec("triton") is None:
        log.warning("Triton is not installed, so the GPU runs plain torch, which is much slower")
        return plain
    for kernels, otherwise in _WHAT_COMES_NEXT.items():
        if kernels == "fp8" and settings.quantize != "fp8":
            continue
        try:
            fused = _fused_backend(kernels, gpu, plain, settings)
            check_kernels(fused, plain, settings.quantize)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            _report(gpu, "Triton kernels", error, otherwise, safe_path="plain")
        else:
            return fused
    return plain


def _fused_backend(
    kernels: str, gpu: Gpu, plain: PlainBackend, settings: EngineSettings
) -> "FusedBackend":
    from serve_app.model.gpu.fp8 import Fp8Backend
    from serve_app.model.gpu.fused import FusedBackend

    given = {field.name: getattr(plain, field.name) for field in fields(plain)}
    given["processors"] = gpu.processors
    given["tuning"] = Tuning() if kernels == "decode" else tuning_for(gpu.capability, plain.dtype)
    if kernels == "fp8":
        return Fp8Backend(**given, has_adapters=settings.adapter_slots > 0)
    return FusedBackend(**given)


def _checked_graphs(gpu: Gpu, runner: GpuRunner, rows: int) -> DecodeGraphs | None:
    model = runner.model
    kv = runner.kv
    try:
        graphs = DecodeGraphs(model, kv, runner.origins.slots, rows, gpu.capture)
        check_graphs(graphs, model, runner.blocks)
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
