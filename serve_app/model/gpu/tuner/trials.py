"""The trial of one candidate tile: a check against plain torch, then timing against the default.

This runs in the child process, since a faulty kernel may hang or break the CUDA context.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from serve_app.model.config import ModelConfig
from serve_app.model.gpu import checks
from serve_app.model.gpu.backends import fused_backend, plain_backend
from serve_app.model.gpu.candidates import candidates
from serve_app.model.gpu.device import Gpu
from serve_app.model.gpu.random_inputs import Noise, matrix_shapes, random_matrices
from serve_app.model.gpu.tuner.timing import Timer, copies_to_rotate, timer
from serve_app.model.gpu.tuner.workloads import AttentionStep, attention_workloads
from serve_app.model.gpu.tuning import (
    ROW_COUNTS,
    SLOTS,
    Slot,
    Tile,
    Tuning,
    has_tensor_cores,
    tuning_for,
)
from serve_app.model.gpu.tuning_cache import tuning_path
from serve_app.model.runner import LOGIT_ROWS
from serve_app.settings.engine import EngineSettings

if TYPE_CHECKING:
    from serve_app.model.gpu.fused import FusedBackend
    from serve_app.model.gpu.products import PackedMatrix

ROUNDS = 3

Times = dict[str, list[tuple[float, float]]]
"""Maps a workload's name to (default's seconds, candidate's seconds) for each round."""


class Lineup(NamedTuple):
    """The candidate tiles for this GPU, and the path where the result is saved."""

    gpu_name: str
    defaults: Tuning
    candidates: dict[Slot, list[Tile]]
    path: Path


class Trials:
    """Runs trials on the GPU, and holds the inputs that they share."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype, settings: EngineSettings) -> None:
        self._gpu = Gpu()
        self._settings = settings
        self._plain = plain_backend(self._gpu, config, dtype, settings)
        self._defaults = tuning_for(self._gpu.capability, dtype, self._plain.int8_cache)

    def lineup(self) -> Lineup:
        scheme = self._settings.quantize
        # In FP8 only the LM head uses our matmul kernel, and it has at most LOGIT_ROWS rows.
        most_rows = {"none": 0, "fp8": LOGIT_ROWS}.get(scheme, ROW_COUNTS[-1])
        slots = [slot for slot in SLOTS if not isinstance(slot, int) or slot <= most_rows]
        tensor_cores = has_tensor_cores(self._gpu.capability, self._plain.dtype)
        return Lineup(
            self._gpu.name,
            self._defaults,
            {slot: candidates(slot, self._defaults, tensor_cores) for slot in slots},
            tuning_path(self._gpu, self._plain, scheme),
        )

    def is_broken(self) -> bool:
        return self._gpu.is_broken()

    @torch.inference_mode()
    def run(self, slot: Slot, tile: Tile) -> Times:
        """Time a tile against the default. Raises if it fails to compile or gives wrong results."""
        torch.cuda.empty_cache()  # Free the memory pools of the last trial's graphs.
        default, candidate = map(
            self._backend, (self._defaults, self._defaults.with_tile(slot, tile))
        )
        self._check(slot, candidate)
        timers = self._product_timers if isinstance(slot, int) else self._attention_timers
        return {
            name: [(before(), after()) for _ in range(ROUNDS)]
            for name, (before, after) in timers(slot, [default, candidate]).items()  # type: ignore[arg-type]
        }

    def _backend(self, tuning: Tuning) -> "FusedBackend":
        fp8 = self._settings.quantize == "fp8"
        return fused_backend(self._gpu, self._plain, self._settings, tuning, fp8=fp8)

    def _check(self, slot: Slot, backend: "FusedBackend") -> None:
        if isinstance(slot, int):
            checks.check_products(backend, self._plain, self._settings.quantize, [slot])
        elif slot == "prefill":
            checks.check_prefill(backend, self._plain)
        else:
            checks.check_decode(backend, self._plain, shared=slot == "shared")

    def _attention_timers(
        self, kernel: str, backends: Sequence["FusedBackend"]
    ) -> dict[str, list[Timer]]:
        """Map each attention workload to a timer for each back end.

        The timers cover all of `attend_and_activate` and not only the attention kernel, since a
        tile that splits the keys further also makes the merge kernel slower.
        """

        def timer_of(backend: "FusedBackend", step: AttentionStep) -> Timer:
            attend = partial(backend.attend_and_activate, batch=step.batch, plan=step.plan(backend))
            launches = [partial(attend, step.projected, cache) for cache in step.caches]
            return timer(launches, graphed=kernel != "prefill")

        workloads = attention_workloads(kernel, self._gpu.processors, self._plain.config.context)
        steps = {
            name: AttentionStep(self._gpu, backends[0], own) for name, own in workloads.items()
        }
        return {name: [timer_of(one, step) for one in backends] for name, step in steps.items()}

    def _product_timers(
        self, most_rows: int, backends: Sequence["FusedBackend"]
    ) -> dict[str, list[Timer]]:
        """Return each back end's matmul timers, for the smallest and largest row count of a tile.

        The tile for `most_rows` serves every count from `most_rows // 2 + 1` up to `most_rows`.
        """

        def timer_of(backend: "FusedBackend", rows: int) -> Timer:
            noise = Noise(backend.device)
            inputs = [noise(rows, matrix.inputs).to(backend.dtype) for matrix in self._matrices[0]]

            def multiply(matrices: list["PackedMatrix"]) -> None:
                for matrix, x in zip(matrices, inputs, strict=True):
                    backend.multiply_packed(matrix, x)

            return timer([partial(multiply, matrices) for matrices in self._matrices])

        counts = dict.fromkeys([most_rows // 2 + 1, most_rows])
        return {f"{rows} rows": [timer_of(one, rows) for one in backends] for rows in counts}

    @cached_property
    def _matrices(self) -> list[list["PackedMatrix"]]:
        """Random quantised weights for timing the matmul kernel, as several identical sets.

        A set has a decoder layer's fused QKV and fc_in matrix, and its fused out_proj and fc_out.
        With FP8 it has only the LM head, since nothing else then uses this kernel. The timers cycle
        through the sets, so that no weights are still in the L2 cache when they are read.
        """
        from serve_app.model.gpu.products import pack

        *layer, head = matrix_shapes(self._plain, self._settings.quantize)
        is_fp8 = self._settings.quantize == "fp8"
        noise, results = Noise(self._gpu.device), torch.float32 if is_fp8 else self._plain.dtype
        matrices = [random_matrices(shape, noise)[0] for shape in ([head] if is_fp8 else layer)]
        matrices = [replace(matrix, bias=matrix.bias.to(results)) for matrix in matrices]
        copies = copies_to_rotate(self._gpu, sum(matrix.weight.nbytes for matrix in matrices))
        return [[pack(matrix, self._gpu.device) for matrix in matrices] for _ in range(copies)]
