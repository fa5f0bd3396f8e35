"""Threads for work that is too long for the event loop, arranged so that little of it queues."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

T = TypeVar("T")
Kind = Literal["read", "tokenize", "write"]
"""Reading a body tokenises no more than a model can use, and "tokenize" may go through it all."""

_SMALL_BYTES = 64 * 1024
_THREADS_A_LANE = 2


class Lanes:
    """A large job waits only for others of its kind that are within four times its size.

    A thread for each would have no bound on memory: tokenising 4 MB takes 500 MB.
    """

    def __init__(self) -> None:
        self._lanes: dict[tuple[Kind, int], ThreadPoolExecutor] = {}

    async def run(self, work: Callable[[], T], kind: Kind, size: int) -> T:
        """`size` is that of the body or the reply, in bytes."""
        if size <= _SMALL_BYTES:
            return await asyncio.to_thread(work)
        lane = (kind, ((size - 1) // _SMALL_BYTES).bit_length() // 2)
        if lane not in self._lanes:
            self._lanes[lane] = ThreadPoolExecutor(_THREADS_A_LANE, f"gptj-{kind}")
        return await asyncio.get_running_loop().run_in_executor(self._lanes[lane], work)
