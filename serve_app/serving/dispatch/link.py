"""An ingress's end of its link to one replica, and a call's record of where its requests are."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Protocol

from serve_app.errors import GptjError
from serve_app.protocol.capacity import Capacity
from serve_app.protocol.messages import Event, Request, Unfinished
from serve_app.serving.dispatch.feeds import News, Order


class ReplicaLostError(Exception):
    def __init__(self, reason: str, *, blameless: bool = False, node: str = "") -> None:
        super().__init__(reason)
        self.blameless = blameless
        """Whether it is known that no request caused it."""
        self.node = node


class Channel(Protocol):
    answers: int
    """Grows whenever the replica has taken orders."""

    def feed(self, link: str) -> AsyncGenerator[News, None]:
        """Ends only by being closed, or with ReplicaLostError."""

    def send(self, link: str, order: Order) -> None:
        """Orders arrive in order. If one cannot be delivered, the feed fails."""

    async def ask(self, method: str) -> Any:
        """Call another of the replica's methods."""


class Passage:
    """One call's requests, with the tokens that its caller has been given."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = {request.id: request for request in requests}
        self.key_id, self.priority = requests[0].key_id, requests[0].options.priority
        self.unfinished = Unfinished(requests)
        self.waiting = deque(requests)
        self.started = time.monotonic()
        self.accepted = False
        self.losses = 0
        self.suspect_until, self.suspect_on = 0.0, ""
        self.news = asyncio.Event()
        self.events: list[Event] = []
        self.failure: GptjError | None = None
        self._sent: dict[str, dict[int, Event]] = {}

    def deliver(self, event: Event) -> None:
        self.unfinished.note(event)
        self.events.append(event)
        self.news.set()
        if event.request_id in self.unfinished:
            choices = self._sent.setdefault(event.request_id, {})
            if event.index not in choices:
                choices[event.index] = Event(request_id=event.request_id, index=event.index)
            choices[event.index].token_ids += event.token_ids
            choices[event.index].scores += event.scores
            choices[event.index].finish_reason = event.finish_reason

    def fail(self, failure: GptjError) -> None:
        self.failure = failure
        self.news.set()

    def take_back(self, request_id: str) -> None:
        """Wait again, as a request that carries on from what was delivered."""
        sent = self._sent.get(request_id, {}).values()
        self.waiting.appendleft(self.requests[request_id].after(sent))


class Link:
    def __init__(self, name: str, channel: Channel, capacity: Capacity) -> None:
        self.name, self.channel, self.capacity = name, channel, capacity
        self.owners: dict[str, tuple[Passage, float]] = {}
        """For each request on the replica, its call and how long it waited to get there."""
        self.calls: Counter[Passage] = Counter()
        self.missed_heartbeats, self._answers = 0, -1

    def heartbeat(self, backlog: int) -> None:
        """Counted and not timed, so that a pause of our own is not held against the replica."""
        silent = self.channel.answers == self._answers
        self.missed_heartbeats = self.missed_heartbeats + 1 if silent else 0
        self._answers = self.channel.answers
        self.send(Order(backlog=backlog))

    def has_room(self, passage: Passage) -> bool:
        """Enough to keep the batch full. The rest wait for whichever replica is free first."""
        if own := self.calls[passage]:
            return own < self.capacity.sequences
        return len(self.calls) < 2 * self.capacity.sequences

    def add(self, passage: Passage, request: Request) -> None:
        self.owners[request.id] = (passage, time.monotonic() - passage.started)
        self.calls[passage] += 1

    def deliver(self, events: list[Event]) -> None:
        for event in events:
            if owner := self.owners.get(event.request_id):
                passage, waited = owner
                if event.first_token_seconds is not None:
                    event.first_token_seconds += waited
                if event.queue_seconds is not None:
                    event.queue_seconds += waited
                passage.deliver(event)
                if event.request_id not in passage.unfinished:
                    self._forget(event.request_id)

    def abort(self, passage: Passage) -> None:
        if passage in self.calls:
            own = [name for name in passage.unfinished if name in self.owners]
            for name in own:
                self._forget(name)
            self.send(Order(aborts=own))

    def send(self, order: Order) -> None:
        self.channel.send(self.name, order)

    def _forget(self, request_id: str) -> None:
        passage, _ = self.owners.pop(request_id)
        self.calls[passage] -= 1
        if not self.calls[passage]:
            del self.calls[passage]
