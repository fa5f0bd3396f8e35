"""A replica's end of its links: orders come in batches, and one feed takes all tokens back."""

import asyncio
import pickle
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from serve_app.engine.thread import EngineThread, Inbox
from serve_app.errors import UnavailableError
from serve_app.protocol.capacity import Capacity
from serve_app.protocol.messages import Event, Request

HEARTBEAT_SECONDS = 2
_MISSED_HEARTBEATS = 15


class Order(NamedTuple):
    requests: Sequence[Request] = ()
    aborts: Sequence[str] = ()
    backlog: int | None = None
    """In a heartbeat: this replica's share of the tokens that wait in the ingress."""


class OtherModel:
    """All that a replica says to an ingress of another model, as it may meet during an update."""


News = OtherModel | Capacity | list[Event] | UnavailableError
"""A feed's messages: first, between and last. Serve would log a traceback for a raised error."""


@dataclass
class _Subscriber:
    inbox: Inbox
    backlog: int = 0
    silence: int = 0


class Feeds:
    """Messages are pickled here, since Ray's own way of doing that is several times slower."""

    def __init__(self, thread: EngineThread, observe: Callable[[list[Event]], None]) -> None:
        self._thread, self._observe = thread, observe
        self._subscribers: dict[str, _Subscriber] = {}
        self._asked = False

    async def feed(self, link: str) -> AsyncGenerator[bytes, None]:
        """Closing it aborts the link's requests."""
        try:
            subscriber = self._subscribers[link] = _Subscriber(self._thread.open())
        except UnavailableError as error:
            yield pickle.dumps(error)
            return
        watch = asyncio.create_task(_end_when_silent(subscriber))
        try:
            yield pickle.dumps(self._thread.engine.capacity)
            while True:
                events = await subscriber.inbox.take()
                yield pickle.dumps(events)
                self._observe(events)
        except UnavailableError as error:
            yield pickle.dumps(error)
        finally:
            watch.cancel()
            self._thread.release(self._subscribers.pop(link).inbox)

    def submit(self, link: str, orders: bytes) -> None:
        with suppress(KeyError):  # Its feed has ended, which tells the ingress.
            subscriber = self._subscribers[link]
            subscriber.silence = 0
            requests: list[Request] = []
            aborts: list[str] = []
            for order in pickle.loads(orders):
                requests += order.requests
                aborts += order.aborts
                subscriber.backlog = subscriber.backlog if order.backlog is None else order.backlog
            self._asked |= bool(requests)
            if requests or aborts:
                self._thread.submit(subscriber.inbox, requests, aborts)

    def take_demand(self) -> int:
        """Tokens still to compute, and at least 1 if any request came since this was last asked."""
        asked, self._asked = self._asked, False
        backlog = sum(subscriber.backlog for subscriber in self._subscribers.values())
        return max(self._thread.stats.outstanding_tokens + backlog, asked)


async def _end_when_silent(subscriber: _Subscriber) -> None:
    """Ray does not end a call whose caller has died."""
    while subscriber.silence < _MISSED_HEARTBEATS:
        await asyncio.sleep(HEARTBEAT_SECONDS)
        subscriber.silence += 1
    subscriber.inbox.put((), "the ingress went silent")
