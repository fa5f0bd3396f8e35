"""Generations that another call, perhaps on another ingress, may look at or end."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


class Watched:
    """A running generation, with the text so far, that other calls can find by its key."""

    def __init__(self) -> None:
        self.text = ""
        self._aborted = False
        self._wait: asyncio.Timeout | None = None

    def abort(self) -> None:
        if self._wait and not self._aborted:
            self._wait.reschedule(0)
        self._aborted = True

    async def unless_aborted(self, work: Awaitable[T]) -> T | None:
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
    """One ingress's. If a handle is used twice, it names the later generation."""

    def __init__(self) -> None:
        self._running: dict[str, Watched] = {}

    @contextmanager
    def watching(self, handle: str | None) -> Iterator[Watched]:
        watched = Watched()
        if handle:
            self._running[handle] = watched
        try:
            yield watched
        finally:
            if handle and self._running.get(handle) is watched:
                del self._running[handle]

    def look(self, handle: str, abort: bool) -> str | None:
        """The text so far, or None if no such generation runs here."""
        if (watched := self._running.get(handle)) and abort:
            watched.abort()
        return watched.text if watched else None
