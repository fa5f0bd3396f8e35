"""The simulated GPU's state: its memory, unfinished copies, and the graph being captured."""

import time
import warnings
import weakref
from collections import deque
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from benchmarks.cards import CARDS


class CardError(RuntimeError):
    """An operation that a real GPU would refuse, or would silently get wrong."""


class Launch(NamedTuple):
    """One kernel or torch operation that ran on the GPU."""

    name: str
    arguments: dict[str, Any]
    """The arguments by name. A torch operation's results are under "result"."""
    replayed: bool = False


class Stopwatch:
    def __init__(self):
        self.seconds, self._depth = 0.0, 0

    def __enter__(self):
        if not self._depth:
            self.seconds -= time.perf_counter()
        self._depth += 1

    def __exit__(self, *_):
        self._depth -= 1
        if not self._depth:
            self.seconds += time.perf_counter()


class Card:
    def __init__(self):
        self.become("A100")
        self.computes = True
        """If false, kernels do not run and large tensors have only shapes."""
        self.profiling = False
        """Whether peak memory is being measured, for which no kernel need run."""
        self.traces_kernels = False
        """Whether coverage sees every run of a Triton kernel, and not only its first few."""
        self.used = self.peak = self.waits = 0
        self.simulating = Stopwatch()
        """Measures the simulator's own time, which benchmarks subtract from the host's."""
        self.graph = self.launches = None
        self.sync_debug_mode = "default"
        self.pinned = weakref.WeakSet()
        self.copies_begun = 0
        self._in_flight = deque()
        self._allocations = set()

    def become(self, name, *, memory=None, processors=1):
        """Take the specification of the GPU called `name`.

        Few multiprocessors keep the interpreter's grids small. `processors=None` gives the real
        number.
        """
        self.name, self.spec = name, CARDS[name]
        self.total = self.limit = memory or self.spec.memory
        self.processors = processors or self.spec.processors

    def allocate(self, storage):
        key, size = storage._cdata, storage.nbytes()
        # Graphs share one pool, whose size is not simulated.
        if key in self._allocations or self.graph:
            return
        if self.used + size > self.limit:
            raise torch.OutOfMemoryError("CUDA out of memory (simulated)")
        self._allocations.add(key)
        self.used += size
        self.peak = max(self.peak, self.used)
        weakref.finalize(storage, self._free, key, size)

    def _free(self, key, size):
        self._allocations.remove(key)
        self.used -= size

    def begin_copy(self, land):
        """Start an asynchronous copy. `land` runs when the host waits for it or a later one."""
        self.copies_begun += 1
        self._in_flight.append((self.copies_begun, land))

    def wait(self, why, *, until=None):
        """Make the host wait for the whole stream, or for only the first `until` copies."""
        self.refuse_in_capture(why)
        self.waits += 1
        if until is None and self.sync_debug_mode == "warn":
            warnings.warn(f"called a synchronizing CUDA operation: {why}", stacklevel=2)
        last = self.copies_begun if until is None else until
        with self.simulating, _disable_current_modes(), torch.inference_mode():
            while self._in_flight and self._in_flight[0][0] <= last:
                self._in_flight.popleft()[1]()

    def refuse_in_capture(self, what):
        if self.graph:
            raise CardError(f"{what}: operation not permitted when stream is capturing")

    def note(self, launch):
        if self.graph:
            self.graph.launches.append(launch._replace(replayed=True))
        elif self.launches is not None:
            self.launches.append(launch)

    @contextmanager
    def recording(self):
        """Yield a list that collects the launches made inside the block."""
        self.launches = []
        try:
            yield self.launches
        finally:
            self.launches = None


card = Card()


def poison(tensor):
    """Fill a tensor's storage with bytes that are NaN as floats, and -1 as signed integers."""
    tensor.untyped_storage().fill_(1 if tensor.dtype == torch.bool else 255)


def each(kind, change, values):
    """Return `values` with `change` applied to each `kind` in it. torch's pytree is much slower."""
    container = type(values)
    if container is dict:
        return {name: each(kind, change, value) for name, value in values.items()}
    if container is tuple or container is list:
        return container([each(kind, change, value) for value in values])
    return change(values) if issubclass(container, kind) else values


def every(kind, values):
    """List each `kind` in `values`, which may be nested, in order."""
    found, unseen = [], [values]
    while unseen:
        value = unseen.pop()
        container = type(value)
        if container is tuple or container is list:
            unseen += value
        elif container is dict:
            unseen += value.values()
        elif issubclass(container, kind):
            found.append(value)
    return found[::-1]
