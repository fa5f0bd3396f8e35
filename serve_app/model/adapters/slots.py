"""Slots that hold the loaded LoRA adapters, and apply them to a batch on a CPU or a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from serve_app.model.adapters.weights import NO_ADAPTER, AdapterWeights, Target, target_columns
from serve_app.model.plain.backend import Backend
from serve_app.model.transfer import pinned

Adapt = Callable[[int, tuple[Target, ...], Tensor, Tensor], None]
"""Adds LoRA's update in place, given (layer, targets, a matmul's input, its output)."""
_Placed = dict[tuple[int, Target], tuple[Tensor, ...]]
_ALIGNED_RANKS = 8


class Slots(ABC):
    """A fixed number of slots for LoRA weights on the model's device."""

    def __init__(self, backend: Backend) -> None:
        attention = backend.heads * backend.config.head_size
        self.columns = target_columns(backend.config.width, attention, backend.inner)

    def stage(self, weights: AdapterWeights) -> Any:
        """Convert an adapter's weights to the form that `load` takes.

        The default is to return them unchanged. Safe to call from any thread.
        """
        return weights

    @abstractmethod
    def load(self, slot: int, weights: Any) -> None: ...

    @abstractmethod
    def select(self, host: NDArray[Any], placed: Tensor) -> Adapt:
        """Return the function that applies LoRA to one batch.

        `host` and `placed` both give each token's adapter slot, on the host and on the device.
        """


class SeparateSlots(Slots):
    """LoRA slots for a CPU: each adapter is multiplied only with the rows that use it.

    A CPU is limited by arithmetic, so many small matmuls cost less than one large, masked matmul.
    """

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._held: dict[int, _Placed] = {}

    def load(self, slot: int, weights: AdapterWeights) -> None:
        self._held[slot] = {
            place: tuple(torch.tensor(array, dtype=torch.float32).contiguous() for array in factors)
            for place, factors in weights.items()
        }

    def select(self, host: NDArray[Any], placed: Tensor) -> Adapt:
        bounds = pairwise([0, *(np.flatnonzero(np.diff(host)) + 1).tolist(), len(host)])
        runs = [(slice(a, b), self._held[host[a]]) for a, b in bounds if host[a] != NO_ADAPTER]

        def adapt(layer: int, targets: tuple[Target, ...], x: Tensor, out: Tensor) -> None:
            x = x.float()
            for target in targets:
                given = x[:, self.columns[target][0]]
                made = out[:, self.columns[target][1]]
                for rows, held in runs:
                    if factors := held.get((layer, target)):
                        down, shift, up = factors
                        _add_product(made[rows], functional.linear(given[rows], down, shift), up)

        return adapt


class StackedSlots(Slots):
    """LoRA slots for a GPU: all adapters are stacked into one matrix, to save kernel launches.

    Every row is multiplied by every slot, and a mask keeps the result of the row's own adapter. No
    shape or address then depends on which adapters a batch uses, so a CUDA graph can capture it.
    """

    def __init__(self, backend: Backend, layers: int, slots: int, rank: int) -> None:
        super().__init__(backend)
        self._rank = -(-rank // _ALIGNED_RANKS) * _ALIGNED_RANKS
        self._owners = torch.arange(slots, device=backend.device).repeat_interleave(self._rank)
        self._places = [(layer, target) for layer in range(layers) for target in self.columns]
        self._widths = [
            span.stop - span.start for _, target in self._places for span in self.columns[target]
        ]
        self._factors, self._shifts = self._zeros(slots * self._rank, backend.dtype, backend.device)
        self.stacks = self._by_place(self._factors, self._shifts)

    def stage(self, weights: AdapterWeights) -> tuple[Tensor, Tensor]:
        """Copy an adapter's `Factors` into one slot's layout, in pinned host memory."""
        factors, shifts = self._zeros(self._rank, self._factors.dtype, torch.device("cpu"))
        stacks = self._by_place(factors, shifts)
        for place, arrays in weights.items():
            for stack, array in zip(stacks[place], arrays, strict=True):
                stack[: len(array)] = torch.tensor(array)
        return pinned(factors, self._factors.device), pinned(shifts, self._factors.device)

    def load(self, slot: int, weights: tuple[Tensor, Tensor]) -> None:
        factors, shifts = weights
        own = slice(slot * self._rank, (slot + 1) * self._rank)
        self._factors[own].copy_(factors, non_blocking=True)
        self._shifts[:, own].copy_(shifts, non_blocking=True)

    def _zeros(self, rows: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
        """Allocate zeroed LoRA matrices and biases for a total LoRA rank of `rows`.

        The `down` and `up` matrices of every layer and target module lie side by side in one
        tensor, so they are loaded into a slot with one copy. The second tensor has the `shift`
        biases.
        """
        factors = torch.zeros(rows, sum(self._widths), dtype=dtype, device=device)
        return factors, factors.new_zeros(len(self._places), rows)

    def _by_place(self, factors: Tensor, shifts: Tensor) -> _Placed:
        matrices = factors.split(self._widths, dim=1)
        stacks = zip(matrices[::2], shifts, matrices[1::2], strict=True)
        return dict(zip(self._places, stacks, strict=True))

    def select(self, host: NDArray[Any], placed: Tensor) -> Adapt:
        foreign = placed[:, None] != self._owners

        def adapt(layer: int, targets: tuple[Target, ...], x: Tensor, out: Tensor) -> None:
            for target in targets:
                (inputs, outputs) = self.columns[target]
                (down, shift, up) = self.stacks[layer, target]
                reduced = functional.linear(x[:, inputs].to(down.dtype), down, shift)
                _add_product(out[:, outputs], reduced.masked_fill_(foreign, 0), up)

        return adapt


def _add_product(out: Tensor, reduced: Tensor, up: Tensor) -> None:
    if out.dtype == up.dtype:
        out.addmm_(reduced, up)
    else:
        out += reduced @ up
