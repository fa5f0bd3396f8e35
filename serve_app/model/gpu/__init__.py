"""The GPU back end: Triton kernels and CUDA graphs, checked at start, or else plain torch."""

import logging
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple, cast

import torch

from serve_app.errors import SettingsError
from serve_app.model.adapters.slots import StackedSlots
from serve_app.model.config import ModelConfig
from serve_app.model.gptj import GPTJ
from serve_app.model.gpu import memory
from serve_app.model.gpu.backends import fused_backend, plain_backend
from serve_app.model.gpu.checks import check_graphs, check_kernels
from serve_app.model.gpu.device import Gpu
from serve_app.model.gpu.graphs import DecodeGraphs
from serve_app.model.gpu.plain import PlainBackend
from serve_app.model.gpu.runner import GpuRunner
from serve_app.model.gpu.tuning import Tuning, tuning_for
from serve_app.model.gpu.tuning_cache import load_tuning, tuning_path
from serve_app.model.plain.backend import Backend
from serve_app.model.weights import Part
from serve_app.settings.engine import EngineSettings

if TYPE_CHECKING:
    from serve_app.model.gpu.fused import FusedBackend

log = logging.getLogger(__name__)


@torch.inference_mode()
def gpu_runner(
    config: ModelConfig,
    parts: Iterable[Part],
    dtype: torch.dtype,
    settings: EngineSettings,
    *,
    assemble: Callable[[Backend, Iterable[Part]], GPTJ] = GPTJ,
) -> GpuRunner:
    """Build the model runner on the current GPU, for a whole model or for one rank's share."""
    gpu = Gpu()
    plain = plain_backend(gpu, config, dtype, settings)
    memory.check_weights_fit(gpu, config, dtype, settings)
    try:
        backend = plain if settings.gpu_path == "plain" else checked_backend(gpu, plain, settings)
        model = assemble(backend, parts)
        if slots := settings.adapter_slots:
            rank = settings.max_adapter_rank or 1
            model.adapters = StackedSlots(backend, len(model.blocks), slots, rank)
        # NCCL's watchdog does not see a collective inside a graph, so a lost rank would hang the
        # other ranks.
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


def checked_backend(gpu: Gpu, plain: PlainBackend, settings: EngineSettings) -> Backend:
    """Return the fastest back end that passes its checks, and warn about each that fails."""
    if find_spec("triton") is None:
        log.warning("Triton is not installed, so the GPU runs plain torch, which is much slower")
        return plain
    for attempt in _attempts(gpu, plain, settings):
        try:
            fused = fused_backend(gpu, plain, settings, attempt.tuning, fp8=attempt.fp8)
            fused.tuned = attempt.tuned
            check_kernels(fused, plain, settings.quantize)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if attempt.tuned:
                what = "The tuned Triton kernels"
                remedy = f"{tuning_path(gpu, plain, settings.quantize)} deleted"
            else:
                what, remedy = "Triton kernels", "gpu_path=plain"
            _report(gpu, what, error, attempt.otherwise, start_with=remedy)
        else:
            return fused
    return plain


class _Attempt(NamedTuple):
    """A configuration of the Triton kernels to try at start."""

    tuning: Tuning
    otherwise: str
    """The warning's words for what happens next if this attempt fails."""
    fp8: bool = False
    tuned: bool = False


def _attempts(gpu: Gpu, plain: PlainBackend, settings: EngineSettings) -> Iterator[_Attempt]:
    """Yield the configurations to try, fastest first."""
    fp8 = settings.quantize == "fp8"
    defaults = tuning_for(gpu.capability, plain.dtype, plain.int8_cache)
    if tuned := load_tuning(gpu, plain, settings.quantize):
        yield _Attempt(tuned, "using the default tiles", fp8, tuned=True)
    if fp8:
        yield _Attempt(defaults, "restoring the FP8 weights for each product, which is slow", fp8)
    # Matmuls are the part of Triton most likely to fail on an old GPU.
    yield _Attempt(defaults, "trying the decode kernels alone")
    yield _Attempt(Tuning(), "using plain torch, which is much slower")


def _checked_graphs(gpu: Gpu, runner: GpuRunner, rows: int) -> DecodeGraphs | None:
    model = runner.model
    cutter = cast("FusedBackend", model.backend).cutter
    try:
        graphs = DecodeGraphs(model, cutter, runner.kv, runner.origins.slots, rows, gpu.capture)
        check_graphs(graphs, model, runner.blocks)
    except Exception as error:
        _report(gpu, "CUDA graphs", error, "decoding without them", start_with="gpu_path=kernels")
        return None
    return graphs


def _report(gpu: Gpu, what: str, error: Exception, otherwise: str, *, start_with: str) -> None:
    """Log a warning that a start-up check failed, ending with the fallback in `otherwise`.

    If the failure broke the CUDA context, no fallback can run in this process. Then raise a
    `SettingsError` that tells the user to start again with `start_with`.
    """
    failure = f"{what} failed their check on the {gpu.name} ({type(error).__name__}: {error})"
    if gpu.is_broken():
        raise SettingsError(f"{failure}; start again with {start_with}") from error
    log.warning("%s; %s", failure, otherwise)
