"""Spreads calls over the replicas, and resumes them from the tokens already sent if one is lost."""

import asyncio
import logging
import math
import secrets
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing

from serve_app.errors import GptjError, ModelReplacedError, UnavailableError
from serve_app.protocol.capacity import Capacity
from serve_app.protocol.messages import Event, Request
from serve_app.serving.dispatch.feeds import HEARTBEAT_SECONDS, Order, OtherModel
from serve_app.serving.dispatch.link import Channel, Link, Passage, ReplicaLostError
from serve_app.serving.dispatch.routing import Router

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
_MISSES_OF_A_SUSPECT = 2
_SECONDS_FOR_RECOVERY = 120


class Dispatcher:
    """Every method runs on the ingress's event loop."""

    def __init__(
        self,
        router: Router,
        max_resumes: int,
        on_resume: Callable[[], None],
        silence_timeout: float = math.inf,
    ) -> None:
        self._router, self._max_resumes, self._on_resume = router, max_resumes, on_resume
        self._silence_timeout = silence_timeout
        self.foreign: set[str] = set()
        """The members that serve another model."""
        self.superseded = False
        """Whether Serve is moving to another model, and so will start no more replicas of ours."""
        self.members: Mapping[str, Channel] = {}
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._links: dict[str, Link] = {}
        self.ready: dict[str, Link] = {}
        """The links that take new requests, oldest first."""
        self.stranded = asyncio.Event()
        """Set while calls wait and there is no replica at all."""
        self._waiting: dict[Passage, None] = {}
        self._full_strength = 0
        self._last_try: Passage | None = None

    async def run(self, requests: Sequence[Request]) -> AsyncGenerator[list[Event], None]:
        """As `Upstream.run`."""
        passage = Passage(requests)
        self._waiting[passage] = None
        try:
            self._place([passage])
            while True:
                await passage.news.wait()
                passage.news.clear()
                events, passage.events = passage.events, []
                finished = not passage.unfinished
                if events or not passage.failure:
                    yield events
                if finished:
                    return
                if passage.failure and not passage.events:
                    raise passage.failure
        finally:
            self._drop(passage)

    def set_members(self, members: Mapping[str, Channel]) -> None:
        """The replicas that Serve offers. One that has left finishes its requests first."""
        self.members = members
        self.foreign &= members.keys()
        for name in members.keys() - self._followers.keys() - self.foreign:
            self._followers[name] = asyncio.create_task(self._follow(name, members[name]))
        self._review()

    def heartbeat(self) -> None:
        backlog = sum(request.expected_load for p in self._waiting for request in p.waiting)
        for name, link in list(self._links.items()):
            link.heartbeat(math.ceil(backlog / len(self.ready)) if name in self.ready else 0)
            if link.missed_heartbeats * HEARTBEAT_SECONDS >= self._silence_timeout:
                self._followers.pop(name).cancel()
                self._lose(name, ReplicaLostError("its replica is frozen", blameless=True))
        self.set_members(self.members)

    @property
    def undecided(self) -> bool:
        """Whether some member has yet to say which model it serves."""
        return bool(self.members.keys() - self._links.keys() - self.foreign)

    def suspects(self) -> list[Passage]:
        """The waiting calls that may have killed a replica."""
        return [passage for passage in self._waiting if passage.suspect_until > time.monotonic()]

    def give_up_waiting(self, failure: GptjError) -> None:
        for passage in list(self._waiting):
            self._fail(passage, failure)

    async def _follow(self, name: str, channel: Channel) -> None:
        """Keep a link to one replica for as long as it is a member, or has our requests."""
        try:
            while name in self.members and name not in self.foreign:
                try:
                    await self._listen(name, channel)
                except ReplicaLostError as loss:
                    self._lose(name, loss)
                except Exception as error:
                    logger.exception("The link to replica %s failed", name)
                    self._lose(name, ReplicaLostError(repr(error)))
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            if self._followers.get(name) is asyncio.current_task():
                del self._followers[name]

    async def _listen(self, name: str, channel: Channel) -> None:
        token = secrets.token_hex(8)
        async with aclosing(channel.feed(token)) as feed:
            async for news in feed:
                if isinstance(news, UnavailableError):
                    raise ReplicaLostError(str(news))
                if isinstance(news, OtherModel):
                    self.foreign.add(name)
                    self._review()
                    return
                if isinstance(news, Capacity):
                    self._links[name] = Link(token, channel, news)
                    self._review()
                    continue
                self._links[name].deliver(news)
                if self._waiting or name not in self.ready:
                    self._review()

    def _review(self) -> None:
        """After anything that may have freed or changed a replica."""
        own = self.members.keys() & self._links.keys()
        # Until the new model's ingress takes over, only those that have left can serve our calls.
        usable = self._links.keys() if self.superseded and not own else own
        for name in [name for name in self._links if name not in usable]:
            if not self._links[name].owners:
                # Serve counts the feed as a running request, and waits for it to end.
                del self._links[name]
                self._followers.pop(name).cancel()
        self.ready = {
            name: link
            for name, link in self._links.items()
            if name in usable and link.missed_heartbeats < _MISSES_OF_A_SUSPECT
        }
        # The new order is kept, or one urgent call after another could use the same early place.
        self._waiting = dict.fromkeys(_by_priority(list(self._waiting)))
        self._place(list(self._waiting))

    def _place(self, passages: list[Passage]) -> None:
        for passage in passages if self.ready else ():
            orders: dict[Link, list[Request]] = defaultdict(list)
            try:
                self._choose_links(passage, orders)
            except GptjError as refusal:
                orders.clear()
                self._fail(passage, refusal)
            for link, requests in orders.items():
                link.send(Order(requests))
            if not passage.waiting:
                self._waiting.pop(passage, None)
        if self.superseded and not (self._links or self.undecided):
            self.give_up_waiting(ModelReplacedError("the model is being replaced; ask again"))
        if self._waiting and not self.ready:
            self.stranded.set()
        else:
            self.stranded.clear()

    def _choose_links(self, passage: Passage, orders: dict[Link, list[Request]]) -> None:
        links = self._allowed(passage)
        while passage.waiting and (
            free := [name for name in links if links[name].has_room(passage)]
        ):
            largest = max(link.capacity for link in self.ready.values())
            for request in [passage.waiting[0]] if passage.accepted else passage.waiting:
                if refusal := largest.refusal(request):
                    raise refusal
            request = passage.waiting[0]
            fitting = (
                n
                for n in free
                if links[n].capacity == largest or not links[n].capacity.refusal(request)
            )
            if not (loads := {name: len(links[name].owners) for name in fitting}):
                return
            link = links[self._router.choose(request, loads)]
            link.add(passage, passage.waiting.popleft())
            orders[link].append(request)
            if passage.losses == self._max_resumes > 1:
                self._last_try = passage
            if not passage.accepted:
                passage.accepted = True
                if request.stream:
                    passage.news.set()

    def _allowed(self, passage: Passage) -> dict[str, Link]:
        """A call that was on a lost replica may be what killed it, so it never gets the oldest.

        With only that one left, it waits for the replacement. Last tries take turns, so that calls
        which only shared its replicas do not go down with it.
        """
        if passage.losses == self._max_resumes > 1 and self._last_try not in (None, passage):
            return {}
        if (
            passage.suspect_until > time.monotonic()
            and max(self._full_strength, len(self.ready)) > 1
        ):
            return dict(list(self.ready.items())[1:])
        return self.ready

    def _lose(self, name: str, loss: ReplicaLostError) -> None:
        if (link := self._links.pop(name, None)) is None:
            return
        self._full_strength = len(self.members.keys() | {name} | self._links.keys())
        self.ready.pop(name, None)
        for request_id, (passage, _) in reversed(link.owners.items()):
            passage.take_back(request_id)
        for passage in link.calls:
            passage.losses += 1
            if passage.losses > self._max_resumes:
                problem = f"the request lost its replica {passage.losses} time(s), and was given up"
                self._fail(passage, UnavailableError(problem))
                continue
            logger.warning("id=%s is resumed: %s", passage.waiting[0].id, loss)
            self._on_resume()
            if not loss.blameless:
                passage.suspect_until = time.monotonic() + _SECONDS_FOR_RECOVERY
                passage.suspect_on = loss.node
        resumed = (passage for passage in link.calls if not passage.failure)
        self._waiting = dict.fromkeys(resumed) | self._waiting
        self._review()

    def _fail(self, passage: Passage, failure: GptjError) -> None:
        passage.fail(failure)
        self._waiting.pop(passage, None)

    def _drop(self, passage: Passage) -> None:
        self._waiting.pop(passage, None)
        freed = bool(passage.unfinished) or self._last_try is passage
        if self._last_try is passage:
            self._last_try = None
        if freed:
            for link in self._links.values():
                link.abort(passage)
            self._review()


def _by_priority(queue: list[Passage]) -> list[Passage]:
    """Each API key keeps its places in the queue, and its most urgent calls take the first."""
    by_key: dict[str, deque[Passage]] = defaultdict(deque)
    for passage in sorted(queue, key=lambda passage: passage.priority):
        by_key[passage.key_id].append(passage)
    return [by_key[place.key_id].popleft() for place in queue]
