"""LoRA on a CPU: one kernel call for each matmul, however many adapters are in use."""

import ctypes
import logging
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serve_app.model.adapters.slots import Adapt, SeparateSlots, Slots
from serve_app.model.adapters.weights import (
    CONTRACTING,
    EXPANDING,
    NO_ADAPTER,
    AdapterWeights,
    Target,
)
from serve_app.model.cpu import probes
from serve_app.model.cpu.backend import CompiledBackend, CpuBackend
from serve_app.model.cpu.native import FactorFields, dense

logger = logging.getLogger(__name__)

_TARGETS = EXPANDING + CONTRACTING


def cpu_slots(backend: CpuBackend) -> Slots:
    """Return LoRA slots that use the compiled kernel, or torch if that kernel fails its check."""
    if isinstance(backend, CompiledBackend):
        if not (fault := probes.adapters_fault(CompiledSlots(backend), SeparateSlots(backend))):
            return CompiledSlots(backend)
        logger.warning("Not using the compiled kernel for adapters: %s", fault)
    return SeparateSlots(backend)


class CompiledSlots(SeparateSlots):
    """LoRA slots whose adapters are applied by the compiled kernel."""

    def __init__(self, backend: CompiledBackend) -> None:
        super().__init__(backend)
        self._adapt = backend.library.adapt
        self._layers = backend.config.layers
        self._tables: dict[int, ctypes.Array[FactorFields]] = {}

    def load(self, slot: int, weights: AdapterWeights) -> None:
        super().load(slot, weights)
        self._tables[slot] = table = (FactorFields * (self._layers * len(_TARGETS)))()
        for (layer, target), (down, shift, up) in self._held[slot].items():
            (given, made) = self.columns[target]
            rank = len(shift)
            inputs = given.stop - given.start
            outputs = made.stop - made.start
            if (down.shape, up.shape) != ((rank, inputs), (rank, outputs)):
                raise ValueError(f"the adapter's {target} does not match this model's shape")
            table[_table_index(layer, target)] = FactorFields(
                down.data_ptr(),
                shift.data_ptr(),
                up.data_ptr(),
                rank,
                given.start,
                inputs,
                made.start,
                outputs,
            )

    def select(self, host: NDArray[Any], placed: Tensor) -> Adapt:
        plain = super().select(host, placed)
        order = np.argsort(host, kind="stable")[np.count_nonzero(host == NO_ADAPTER) :]
        tables = torch.tensor([ctypes.addressof(self._tables[s]) for s in host[order].tolist()])
        rows = torch.from_numpy(order)

        def adapt(layer: int, targets: tuple[Target, ...], x: Tensor, out: Tensor) -> None:
            # A matmul that torch computed may be in a form that the kernel does not take.
            if out.dtype != torch.float32 or not out.is_contiguous():
                plain(layer, targets, x, out)
                return
            inputs, outputs = (columns.stop for columns in self.columns[targets[-1]])
            if (len(x), *out.shape) != (len(host), len(host), outputs):
                raise ValueError("the product does not belong to this step")
            x = dense(x, inputs)
            self._adapt(
                rows.data_ptr(),
                tables.data_ptr(),
                len(order),
                _table_index(layer, targets[0]),
                len(targets),
                x.data_ptr(),
                inputs,
                out.data_ptr(),
                outputs,
                torch.get_num_threads(),
            )

        return adapt


def _table_index(layer: int, target: Target) -> int:
    return layer * len(_TARGETS) + _TARGETS.index(target)
