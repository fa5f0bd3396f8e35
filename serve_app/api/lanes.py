"""Thread pools, called lanes, for the parsing and formatting that would block the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

T = TypeVar("T")
Kind = Literal["read", "tokenize", "write"]
"""The kinds of job, which have separate thread pools. A "read" job parses a body, and tokenises
only as much text as fits the context. A "tokenize" job may tokenise a whole body, which is far
slower. A "write" job formats a reply."""

_SMALL_BYTES = 64 * 1024
_THREADS_PER_LANE = 2


class Lanes:
    """Keeps a small thread pool for each kind and size of large job.

    A large job waits only for jobs of its kind that are within four times its size. A thread for
    each job would have no bound on memory: tokenising 4 MB takes 500 MB.
    """

    def __init__(self) -> None:
        self._lanes: dict[tuple[Kind, int], ThreadPoolExecutor] = {}

    async def run(self, work: Callable[[], T], kind: Kind, size: int) -> T:
        """Run `work` on a thread. `size` is the size of the body or the reply, in bytes."""
        if size <= _SMALL_BYTES:
            return await asyncio.to_thread(work)
        lane = (kind, ((size - 1) // _SMALL_BYTES).bit_length() // 2)
        if lane not in self._lanes:
            self._lanes[lane] = ThreadPoolExecutor(_THREADS_PER_LANE, f"gptj-{kind}")
        return await asyncio.get_running_loop().run_in_executor(self._lanes[lane], work)
