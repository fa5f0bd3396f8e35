"""The replicas that an ingress may send to, through their starts, failures and updates."""

import asyncio
import logging
import math
import secrets
from collections.abc import Callable, Mapping
from contextlib import aclosing

from serve_app.errors import UnavailableError
from serve_app.protocol.capacity import Capacity
from serve_app.protocol.request_group import RequestGroup
from serve_app.serving.dispatch.replica_client import (
    HEARTBEAT_SECONDS,
    OtherModel,
    ReplicaClient,
    ReplicaLostError,
    Transport,
)

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
_MISSES_BEFORE_NO_WORK = 2


class ReplicaSet:
    """Keeps a client for each replica of this ingress's model. It runs on the event loop.

    A replica that Serve has withdrawn gets no new requests, and its stream is closed once its
    requests have finished. The exception is an update, in which the old ingress must serve until a
    new one takes over: while it has no other replica, it keeps using the withdrawn ones.
    """

    def __init__(
        self,
        on_change: Callable[[], None],
        on_loss: Callable[[ReplicaClient, ReplicaLostError, int], None],
        silence_timeout: float = math.inf,
    ) -> None:
        """`on_change` is called after any event that may have made room for requests.

        `on_loss` is called with a lost replica's client, the cause, and the number of replicas.
        """
        self._on_change = on_change
        self._on_loss = on_loss
        self._silence_timeout = silence_timeout
        self.members: Mapping[str, Transport] = {}
        """The replicas that Serve offers, by name."""
        self.foreign: set[str] = set()
        """The members that serve another model."""
        self.superseded = False
        """Whether Serve is moving to another model, and so will start no more replicas of ours."""
        self.ready: dict[str, ReplicaClient] = {}
        """The clients that take new requests, oldest first."""
        self._clients: dict[str, ReplicaClient] = {}
        self._connecting: dict[str, asyncio.Task[None]] = {}

    @property
    def undecided(self) -> bool:
        """Whether some member has yet to say which model it serves."""
        return bool(self.members.keys() - self._clients.keys() - self.foreign)

    @property
    def gone_for_good(self) -> bool:
        """Whether an update has left no replica of our model, and none to come."""
        return self.superseded and not (self._clients or self.undecided)

    def set_members(self, members: Mapping[str, Transport]) -> None:
        self.members = members
        self.foreign &= members.keys()
        for name in members.keys() - self._connecting.keys() - self.foreign:
            self._connecting[name] = asyncio.create_task(self._stay_connected(name, members[name]))
        self._refresh()

    def heartbeat(self, backlog: int) -> None:
        """Tell each replica its share of the waiting tokens, and drop replicas that are frozen."""
        for name, client in list(self._clients.items()):
            client.heartbeat(math.ceil(backlog / len(self.ready)) if name in self.ready else 0)
            if client.missed_heartbeats * HEARTBEAT_SECONDS >= self._silence_timeout:
                self._connecting.pop(name).cancel()
                self._lose(name, ReplicaLostError("its replica is frozen", blameless=True))
        self.set_members(self.members)

    def abort(self, group: RequestGroup) -> None:
        for client in self._clients.values():
            client.abort(group)
        self._refresh()

    async def _stay_connected(self, name: str, transport: Transport) -> None:
        """Keep a stream open to one replica, reconnecting for as long as it is a member."""
        try:
            while name in self.members and name not in self.foreign:
                try:
                    await self._read_stream(name, transport)
                except ReplicaLostError as loss:
                    self._lose(name, loss)
                except Exception as error:
                    logger.exception("The stream from replica %s failed", name)
                    self._lose(name, ReplicaLostError(repr(error)))
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            if self._connecting.get(name) is asyncio.current_task():
                del self._connecting[name]

    async def _read_stream(self, name: str, transport: Transport) -> None:
        stream_id = secrets.token_hex(8)
        async with aclosing(transport.stream(stream_id)) as messages:
            async for message in messages:
                match message:
                    case list() if name in self.ready:
                        self._clients[name].deliver(message)
                        self._on_change()
                    case list():  # These may be a withdrawn replica's last outputs.
                        self._clients[name].deliver(message)
                        self._refresh()
                    case Capacity():
                        self._clients[name] = ReplicaClient(stream_id, transport, message)
                        self._refresh()
                    case OtherModel():
                        self.foreign.add(name)
                        self._refresh()
                        return
                    case UnavailableError():
                        raise ReplicaLostError(str(message))

    def _refresh(self) -> None:
        """Recompute `ready`, and close the streams of withdrawn replicas that have become idle."""
        usable = self.members.keys() & self._clients.keys()
        if self.superseded and not usable:
            usable = set(self._clients)
        for name in self._clients.keys() - usable:
            if not self._clients[name].in_flight:
                # Serve counts the stream as a running request, and waits for it to end.
                del self._clients[name]
                self._connecting.pop(name).cancel()
        self.ready = {
            name: client
            for name, client in self._clients.items()
            if name in usable and client.missed_heartbeats < _MISSES_BEFORE_NO_WORK
        }
        self._on_change()

    def _lose(self, name: str, loss: ReplicaLostError) -> None:
        if name in self._clients:
            fleet_size = len(self.members.keys() | self._clients.keys())
            self._on_loss(self._clients.pop(name), loss, fleet_size)
            self._refresh()
