"""An event loop on a thread of its own, on which the blocking `Client` runs its calls.

The caller's thread only waits, so a blocking call is safe even inside another event loop, as in a
notebook or a Serve deployment.
"""

import asyncio
import atexit
import os
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator
from concurrent.futures import wait
from contextlib import aclosing
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_SECONDS_TO_CLOSE = 2
_loops: dict[int, asyncio.AbstractEventLoop] = {}
"""Maps a process id to its loop, because a thread does not survive a fork."""


def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the background loop, and return its result."""
    future = asyncio.run_coroutine_threadsafe(coroutine, _loop())
    try:
        return future.result()
    finally:
        future.cancel()  # Ctrl-C may have interrupted the wait.


def iterate(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    """Run an async generator on the background loop, and yield its items. Closing cancels it."""
    queue: SimpleQueue[T | None] = SimpleQueue()

    async def forward() -> None:
        async with aclosing(items):
            async for item in items:
                queue.put(item)

    future = asyncio.run_coroutine_threadsafe(forward(), _loop())
    future.add_done_callback(lambda _: queue.put(None))
    try:
        while (item := queue.get()) is not None:
            yield item
        future.result()
    finally:
        future.cancel()


def _loop() -> asyncio.AbstractEventLoop:
    if (process := os.getpid()) not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(process, loop) is loop:
            threading.Thread(target=loop.run_forever, name="gptj-client", daemon=True).start()
        else:  # Another thread was first.
            loop.close()
    return _loops[process]


@atexit.register
def _close_connections() -> None:
    """Close the connections of clients that are still open, or aiohttp would log each one."""

    async def close() -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await asyncio.get_running_loop().shutdown_asyncgens()

    if loop := _loops.get(os.getpid()):
        wait([asyncio.run_coroutine_threadsafe(close(), loop)], _SECONDS_TO_CLOSE)
