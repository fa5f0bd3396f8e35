"""The thread that owns an engine, and the way between it and asyncio callers."""

import asyncio
import logging
import math
import queue
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from serve_app.errors import UnavailableError
from serve_app.protocol.messages import Event, Request, Unfinished

if TYPE_CHECKING:
    from serve_app.engine.engine import Engine

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_STATS = 0.2
_LONGEST_HOLD_SECONDS = 1.0


class Inbox:
    """The events of any number of requests, on their way to one reader."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: deque[Event] = deque()
        self._failure: str | None = None
        self._news = asyncio.Event()

    async def take(self) -> list[Event]:
        """Whatever has gathered. After the last event before a failure, raises UnavailableError."""
        while not self._events:
            if self._failure:
                raise UnavailableError(self._failure)
            await self._news.wait()
            self._news.clear()
        return [self._events.popleft() for _ in range(len(self._events))]

    def put(self, events: Iterable[Event], failure: str | None = None) -> None:
        self._events.extend(events)
        self._failure = self._failure or failure
        with suppress(RuntimeError):  # The reader's loop has closed.
            self._loop.call_soon_threadsafe(self._news.set)


class EngineThread:
    """Steps an engine for as long as it has work. Every method is safe from any thread.

    A request's first tokens and a choice's last go out at once. Those between are joined, so that
    all streams together get about `stream_rate` pieces a second, and each at least one.
    """

    def __init__(
        self,
        build: Callable[[], "Engine"],
        stall_timeout: float = math.inf,
        stream_rate: float = math.inf,
    ) -> None:
        """Waits while the thread calls `build`.

        CUDA graphs are so recorded where they are replayed, and there is one team of CPU threads.
        """
        self.stall_timeout, self.stream_rate = stall_timeout, stream_rate
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._open: set[Inbox] = set()
        self._failure: str | None = None
        self._owners: dict[str, Inbox] = {}
        self._unfinished = Unfinished(())
        self._silent: set[str] = set()
        self._held: dict[str, dict[int, Event]] = {}
        self._step_started: float | None = None
        self._progress = (0, 0.0)
        self._stats_taken = self._flushed = 0.0
        built: Future[None] = Future()
        threading.Thread(target=self._main, args=(build, built), name="engine", daemon=True).start()
        built.result()

    async def run(self, requests: Sequence[Request]) -> AsyncGenerator[list[Event], None]:
        """As `Upstream.run`, on this one engine."""
        for request in requests:
            self.engine.check(request)
        inbox, unfinished = self.open(), Unfinished(requests)
        try:
            self.submit(inbox, requests)
            yield []
            while unfinished:
                events = await inbox.take()
                for event in events:
                    unfinished.note(event)
                yield events
        finally:
            self.release(inbox)

    def open(self) -> Inbox:
        with self._lock:
            if self._failure:
                raise UnavailableError(self._failure)
            self._open.add(inbox := Inbox())
        return inbox

    def submit(self, inbox: Inbox, requests: Sequence[Request], aborts: Sequence[str] = ()) -> None:
        """Add requests, which must fit the engine, and then abort those with these ids."""
        self._commands.put(partial(self._change, inbox, requests, aborts))

    def release(self, inbox: Inbox) -> None:
        """Abort whatever is unfinished. Call it once for every `open`."""
        with self._lock:
            self._open.discard(inbox)
        self._commands.put(lambda: self._change(inbox, (), list(self._owners)))

    def check(self) -> None:
        """Raise if the engine has died or stalled, either of which is final."""
        now, started = time.monotonic(), self._step_started
        if (layers := self.engine.executor.progress()) != self._progress[0]:
            self._progress = (layers, now)
        allowed = self.stall_timeout * max(self.engine.step_size, 1)
        if started is not None and now - max(started, self._progress[1]) > allowed:
            self.close(f"the engine stalled for over {allowed:g} s in one layer")
        if self._failure:
            raise UnavailableError(self._failure)

    def close(self, reason: str = "the engine was stopped") -> None:
        """Fail every open inbox and let the thread end after its current step."""
        with self._lock:
            self._failure = self._failure or reason
            inboxes, self._open = self._open, set()
        for inbox in inboxes:
            inbox.put((), self._failure)
        self._commands.put(lambda: None)

    def _main(self, build: Callable[[], "Engine"], built: Future[None]) -> None:
        try:
            self.engine = build()
            self.stats = self.engine.stats()
        except BaseException as error:
            built.set_exception(error)
            return
        built.set_result(None)
        try:
            while not self._failure:
                if not self.engine.busy:
                    self._commands.get()()
                # Only those that are there now, or a flood of them could keep steps from running.
                for _ in range(self._commands.qsize()):
                    self._commands.get()()
                if self.engine.busy and not self._failure:
                    self._step()
                now = time.monotonic()
                if not self.engine.busy or now - self._stats_taken > _SECONDS_BETWEEN_STATS:
                    self.stats, self._stats_taken = self.engine.stats(), now
        except BaseException as error:
            logger.exception("The engine died")
            self.close(f"the engine died of {type(error).__name__}")

    def _step(self) -> None:
        self._step_started = time.monotonic()
        events = self.engine.step()
        self._step_started = None
        due = self._hold(events)
        now = time.monotonic()
        if now - self._flushed >= min(len(self._held) / self.stream_rate, _LONGEST_HOLD_SECONDS):
            due, self._flushed = list(self._held), now
        shares: dict[Inbox, list[Event]] = {}
        for name in due:
            if pieces := self._held.pop(name, None):
                shares.setdefault(self._owners[name], []).extend(pieces.values())
                if name not in self._unfinished:
                    del self._owners[name]
        for inbox, share in shares.items():
            inbox.put(share)

    def _hold(self, events: list[Event]) -> list[str]:
        """Join them to their choices' unsent pieces. Returns the requests that must not wait."""
        due = []
        for event in events:
            name = event.request_id
            pieces = self._held.setdefault(name, {})
            if event.index in pieces:
                pieces[event.index].absorb(event)
            else:
                pieces[event.index] = event
            if event.finish_reason or name in self._silent:
                self._silent.discard(name)
                self._unfinished.note(event)
                due.append(name)
        return due

    def _change(self, inbox: Inbox, requests: Sequence[Request], aborts: Sequence[str]) -> None:
        for request in requests:
            # A reader that lost its connection may be back before its first try was dropped.
            if earlier := self._owners.get(request.id):
                self._change(earlier, (), [request.id])
                earlier.put((), "the request was sent again")
            self._owners[request.id] = inbox
            self._silent.add(request.id)
            self.engine.add(request)
        self._unfinished.update(Unfinished(requests))
        for name in aborts:
            if self._owners.get(name) is inbox:
                del self._owners[name], self._unfinished[name]
                self._silent.discard(name)
                self._held.pop(name, None)
                self.engine.abort(name)
