"""The thread that owns an engine, and the way between it and asyncio callers."""

import asyncio
import logging
import math
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from serve_app.errors import RequestError, UnavailableError
from serve_app.protocol.messages import Event, Request, Unfinished, merge_events

if TYPE_CHECKING:
    from serve_app.engine.engine import Engine

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_STATS = 0.2
_LONGEST_HOLD_SECONDS = 1.0
_MOST_UNMERGED = 1024


class Ticket:
    """One caller's requests and the events it has yet to take."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.abandoned = False
        self._loop = asyncio.get_running_loop()
        self._unfinished = Unfinished(requests)
        self._lock = threading.Lock()
        self._events: list[Event] = []
        self._begun: set[str] = set()
        self._failure: str | None = None
        self._news = asyncio.Event()

    async def events(self) -> AsyncGenerator[list[Event], None]:
        """Whatever has gathered since the last item, until every request has ended."""
        ended = not self.requests
        while not ended:
            await self._news.wait()
            self._news.clear()
            with self._lock:
                events, self._events = self._events, []
                ended = not self._unfinished
            if events:
                yield events
            if self._failure and not ended:
                raise UnavailableError(self._failure)

    def owes(self, request_id: str) -> bool:
        return request_id in self._unfinished

    def add(self, events: list[Event]) -> bool:
        """True if they should not wait, as one is a request's first or a choice's last."""
        with self._lock:
            self._events += events
            if len(self._events) > _MOST_UNMERGED:
                self._events = merge_events(self._events)
            for event in events:
                self._unfinished.note(event)
        begun = len(self._begun)
        self._begun.update(event.request_id for event in events)
        return len(self._begun) > begun or any(event.finish_reason for event in events)

    def fail(self, reason: str) -> None:
        self._failure = reason
        self.wake()

    def wake(self) -> None:
        with suppress(RuntimeError):  # The caller's loop has closed.
            self._loop.call_soon_threadsafe(self._news.set)


class EngineThread:
    """Steps an engine for as long as it has work. Every method is safe from any thread.

    Callers are woken about `stream_rate` times a second between them, and each at least once a
    second: passing a message through Ray costs as much CPU as a good part of a token.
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
        self._stall_timeout, self._stream_rate = stall_timeout, stream_rate
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._open: set[Ticket] = set()
        self._owners: dict[str, Ticket] = {}
        self._failure: str | None = None
        self._step_started: float | None = None
        self._held: set[Ticket] = set()
        self._stats_taken = self._flushed = 0.0
        built: Future[None] = Future()
        threading.Thread(target=self._main, args=(build, built), name="engine", daemon=True).start()
        built.result()

    async def run(self, requests: Sequence[Request]) -> AsyncGenerator[list[Event], None]:
        """As `Upstream.run`, on this one engine."""
        ticket = Ticket(requests)
        try:
            if refusal := self.submit([ticket])[0]:
                raise refusal
            yield []
            async for events in ticket.events():
                yield events
        finally:
            self.release(ticket)

    def submit(self, tickets: Sequence[Ticket]) -> list[RequestError | UnavailableError | None]:
        """Hand tickets to the engine together. For each, why it was refused, or None."""
        refusals = [self._refusal(ticket) for ticket in tickets]
        accepted = [t for t, no in zip(tickets, refusals, strict=True) if not (no or t.abandoned)]
        with self._lock:
            if self._failure:
                return [UnavailableError(self._failure) for _ in tickets]
            self._open.update(accepted)
        self._commands.put(partial(self._add, accepted))
        return [*refusals]

    def release(self, ticket: Ticket) -> None:
        """Abort whatever the ticket has not finished. Call it once for every ticket."""
        ticket.abandoned = True
        with self._lock:
            self._open.discard(ticket)
        self._commands.put(partial(self._abort, ticket))

    def check(self) -> None:
        """Raise if the engine has died or stalled, either of which is final."""
        started = self._step_started
        if started is not None and time.monotonic() - started > self._stall_timeout:
            self.close(f"the engine stalled for over {self._stall_timeout:g} s in one step")
        if self._failure:
            raise UnavailableError(self._failure)

    def close(self, reason: str = "the engine was stopped") -> None:
        """Fail every open ticket and let the thread end after its current step."""
        with self._lock:
            self._failure = self._failure or reason
            tickets, self._open = self._open, set()
        for ticket in tickets:
            ticket.fail(self._failure)
        self._commands.put(lambda: None)

    def _refusal(self, ticket: Ticket) -> RequestError | None:
        try:
            for request in ticket.requests:
                self.engine.check(request)
        except RequestError as error:
            return error
        return None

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
                if self.engine.busy and self._commands.empty():
                    self._step()
                else:
                    self._commands.get()()
                self._take_stats()
        except BaseException as error:
            logger.exception("The engine died")
            self.close(f"the engine died of {type(error).__name__}")

    def _step(self) -> None:
        self._step_started = time.monotonic()
        events = self.engine.step()
        self._step_started = None
        shares: dict[Ticket, list[Event]] = {}
        for event in events:
            if ticket := self._owners.get(event.request_id):
                shares.setdefault(ticket, []).append(event)
        due = {ticket for ticket, share in shares.items() if ticket.add(share)}
        self._held.update(shares)
        now = time.monotonic()
        hold = min(len(self._held) / self._stream_rate, _LONGEST_HOLD_SECONDS)
        if self._held and now - self._flushed >= hold:
            due, self._flushed = self._held, now
        self._held = self._held - due
        for ticket in due:
            ticket.wake()

    def _take_stats(self) -> None:
        now = time.monotonic()
        if not self.engine.busy or now - self._stats_taken > _SECONDS_BETWEEN_STATS:
            self.stats, self._stats_taken = self.engine.stats(), now

    def _add(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            if ticket.abandoned:
                continue
            for request in ticket.requests:
                # A caller that lost its connection may be back before its first try was dropped.
                if earlier := self._owners.get(request.id):
                    self._abort(earlier)
                    earlier.fail("the request was sent again")
                self._owners[request.id] = ticket
                self.engine.add(request)

    def _abort(self, ticket: Ticket) -> None:
        self._held.discard(ticket)
        for request in ticket.requests:
            if self._owners.get(request.id) is ticket:
                del self._owners[request.id]
                if ticket.owes(request.id):
                    self.engine.abort(request.id)
