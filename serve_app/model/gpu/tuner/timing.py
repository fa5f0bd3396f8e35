"""Times kernel launches as serving runs them: with a cold L2 cache, and usually from a graph."""

import math
import time
from collections.abc import Callable, Sequence

import torch

from serve_app.model.gpu.device import Action, Gpu

Timer = Callable[[], float]
"""A function that takes a new measurement, and returns the seconds per launch."""

_SECONDS_A_MEASUREMENT = 0.01
_MOST_COPIES = 64


def copies_to_rotate(gpu: Gpu, size: int) -> int:
    """Return how many copies of a `size`-byte buffer a benchmark must cycle through.

    With that many, each copy has left the L2 cache before it is read again. The count is capped.
    """
    return min(2 * gpu.cache_bytes // size + 1, _MOST_COPIES)


def timer(launches: Sequence[Action], *, graphed: bool = True) -> Timer:
    """Return a timer for `launches`, which do the same work on different buffers."""

    def launch_all() -> None:
        for launch in launches:
            launch()

    if graphed:
        # torch cannot reuse a memory pool once its graphs are gone, so each has a pool of its own.
        run = Gpu().capture(launch_all)
    else:
        run = launch_all
        run()  # The first run may compile kernels.

    def seconds(repeats: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        torch.cuda.synchronize()
        # This also keeps `launches` alive, and so the buffers that the graph reads.
        return (time.perf_counter() - start) / (repeats * len(launches))

    repeats = math.ceil(_SECONDS_A_MEASUREMENT / (seconds(1) * len(launches)))
    return lambda: seconds(repeats)
