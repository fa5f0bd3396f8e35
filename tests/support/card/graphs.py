"""CUDA graphs. Capture only records, and a replay runs none of the caller's Python."""

import weakref
from contextlib import contextmanager
from functools import cache

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.support.card.state import CardError, card, each, poison


class Address:
    """What a graph knows of a tensor: where it was. That does not keep it alive."""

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
        """A replay calls `run(*values)`, with whatever is then at the tensors' addresses."""
        if card.computes:
            self._nodes.append((run, each(torch.Tensor, Address, values)))

    def keep(self, tensor):
        """For a tensor that was made during the capture, and so has no values yet."""
        if card.computes:
            self._pool.append(tensor)
            poison(tensor)

    def replay(self):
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
    """For a launch's record, which must keep no memory alive but its small integer inputs."""

    def shape(tensor):
        if tensor.dtype == torch.int64 and not card.computes:
            return tensor
        return _blank(tensor.shape, tensor.dtype)

    return each(torch.Tensor, shape, values)


@cache
def _blank(shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")
