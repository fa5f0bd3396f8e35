"""Lets Kobold's check and abort routes read or stop a generation that another HTTP call began."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


class Watched:
    """A running generation: its text so far, and a way to abort it from another call."""

    def __init__(self) -> None:
        self.text = ""
        self._aborted = False
        self._wait: asyncio.Timeout | None = None

    def abort(self) -> None:
        if self._wait and not self._aborted:
            self._wait.reschedule(0)
        self._aborted = True

    async def unless_aborted(self, work: Awaitable[T]) -> T | None:
        """Await `work` and return its result, or cancel it and return None after an `abort`."""
        try:
            async with asyncio.timeout(0 if self._aborted else None) as wait:
                self._wait = wait
                return await work
        except TimeoutError:
            if not wait.expired():
                raise
            return None
        finally:
            self._wait = None


class Watchlist:
    """The running Kobold generations of one ingress, for the check and abort routes to find.

    A Kobold client names its generation with a `genkey`, and sends that name in later HTTP calls to
    poll the text or to abort. Generations are stored by handle, which is a hash of the `genkey` and
    the caller. If a handle is used again, it refers to the newer generation.
    """

    def __init__(self) -> None:
        self._running: dict[str, Watched] = {}

    @contextmanager
    def watching(self, handle: str | None) -> Iterator[Watched]:
        """Yield a new `Watched`, which `look` can find by `handle` until the block ends.

        If `handle` is None, it cannot be found.
        """
        watched = Watched()
        if handle:
            self._running[handle] = watched
        try:
            yield watched
        finally:
            if handle and self._running.get(handle) is watched:
                del self._running[handle]

    def look(self, handle: str, abort: bool) -> str | None:
        """Return a generation's text so far, and abort the generation if `abort` is true.

        Returns None if no generation with that handle runs in this ingress.
        """
        if (watched := self._running.get(handle)) and abort:
            watched.abort()
        return watched.text if watched else None
