"""Simulated CUDA graphs. A capture only records, and a replay runs none of the caller's Python."""

import weakref
from contextlib import contextmanager
from functools import cache

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.support.card.state import CardError, card, each, poison
from tests.support.card.tracing import untraced


class Address:
    """The memory that a tensor had at capture. As in a real graph, this does not keep it alive."""

    def __init__(self, tensor):
        self._storage = weakref.ref(tensor.untyped_storage())
        self._dtype = tensor.dtype
        self._layout = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self):
        if (storage := self._storage()) is None:
            raise CardError("a graph uses memory that has been freed")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)


class Graph:
    def __init__(self):
        self.launches = []
        self._nodes = []
        self._pool = []

    def record(self, run, *values):
        """Add a node: each replay calls `run(*values)` on the tensors' memory as it then is."""
        if card.computes:
            self._nodes.append((run, each(torch.Tensor, Address, values)))

    def keep(self, tensor):
        """Add a tensor made during the capture to the graph's pool. It has no values yet."""
        if card.computes:
            self._pool.append(tensor)
            poison(tensor)

    def replay(self):
        untraced(self._replay)

    def _replay(self):
        with card.simulating, _disable_current_modes(), torch.inference_mode():
            for run, values in self._nodes:
                run(*each(Address, Address.tensor, values))
            for tensor in self._pool:  # The pool is shared, so another graph may overwrite it.
                poison(tensor)
            if card.launches is not None:
                card.launches += self.launches


@contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    card.wait("synchronize")
    card.graph = graph
    try:
        yield
    finally:
        card.graph = None


def shapes_of(values):
    """Replace tensors by meta tensors, so that a launch's record keeps no memory alive.

    When the GPU does not compute, int64 tensors are kept, since the counts need their indices.
    """

    def shape(tensor):
        if tensor.dtype == torch.int64 and not card.computes:
            return tensor
        return _blank(tensor.shape, tensor.dtype)

    return each(torch.Tensor, shape, values)


@cache
def _blank(shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")
