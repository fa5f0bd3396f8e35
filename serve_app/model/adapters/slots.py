"""The adapters that a model holds, and two ways to apply them to a step."""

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

Adapt = Callable[[int, tuple[Target, ...], Tensor, Tensor], None]
"""Given a layer, a product's targets and its input, adds the adapters' part to its output."""
_Placed = dict[tuple[int, Target], tuple[Tensor, ...]]
_ALIGNED_RANKS = 8


class Slots(ABC):
    def __init__(self, backend: Backend) -> None:
        attention = backend.heads * backend.config.head_size
        self.columns = target_columns(backend.config.width, attention, backend.inner)

    @abstractmethod
    def load(self, slot: int, weights: AdapterWeights) -> None: ...

    @abstractmethod
    def select(self, host: NDArray[Any], placed: Tensor) -> Adapt:
        """For a step whose tokens have these slots."""


class SeparateSlots(Slots):
    """For a CPU, where arithmetic counts: each adapter multiplies only its own runs of rows."""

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
                given, made = x[:, self.columns[target][0]], out[:, self.columns[target][1]]
                for rows, held in runs:
                    if factors := held.get((layer, target)):
                        down, shift, up = factors
                        _add_product(made[rows], functional.linear(given[rows], down, shift), up)

        return adapt


class StackedSlots(Slots):
    """For a GPU, where launches count: every row meets every slot, and a mask keeps its own.

    So no shape or address depends on which adapters a step has, and a graph can hold it.
    """

    def __init__(self, backend: Backend, layers: int, slots: int, rank: int) -> None:
        super().__init__(backend)
        self._rank = -(-rank // _ALIGNED_RANKS) * _ALIGNED_RANKS
        self._owners = torch.arange(slots, device=backend.device).repeat_interleave(self._rank)

        def zeros(*columns: slice) -> Tensor:
            shape = (len(self._owners), *(span.stop - span.start for span in columns))
            return torch.zeros(shape, dtype=backend.dtype, device=backend.device)

        self.stacks: _Placed = {
            (layer, target): (zeros(inputs), zeros(), zeros(outputs))
            for layer in range(layers)
            for target, (inputs, outputs) in self.columns.items()
        }

    def load(self, slot: int, weights: AdapterWeights) -> None:
        for place, stacks in self.stacks.items():
            own = [stack[slot * self._rank :][: self._rank].zero_() for stack in stacks]
            for rows, array in zip(own, weights.get(place, ()), strict=False):
                rows[: len(array)].copy_(torch.tensor(array))

    def select(self, host: NDArray[Any], placed: Tensor) -> Adapt:
        foreign = placed[:, None] != self._owners

        def adapt(layer: int, targets: tuple[Target, ...], x: Tensor, out: Tensor) -> None:
            for target in targets:
                (inputs, outputs), (down, shift, up) = (
                    self.columns[target],
                    self.stacks[layer, target],
                )
                reduced = functional.linear(x[:, inputs].to(down.dtype), down, shift)
                _add_product(out[:, outputs], reduced.masked_fill_(foreign, 0), up)

        return adapt


def _add_product(out: Tensor, reduced: Tensor, up: Tensor) -> None:
    if out.dtype == up.dtype:
        out.addmm_(reduced, up)
    else:
        out += reduced @ up
