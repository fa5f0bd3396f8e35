"""An ingress's client for one replica, and the messages that pass between the two.

The client opens one stream, on which all its outputs come back, and sends commands in batches.
`serving/replica.py` has the other end.
"""

import asyncio
import pickle
import time
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from ray import serve
from ray.exceptions import RayActorError, RayError
from ray.serve.request_router import RunningReplica

from serve_app.cluster.ray_compat import call_replica
from serve_app.errors import UnavailableError
from serve_app.protocol.capacity import Capacity
from serve_app.protocol.messages import Output, Request
from serve_app.protocol.request_group import RequestGroup

HEARTBEAT_SECONDS = 2
MOST_COMMANDS = 512
"""The most commands that one Ray call carries."""


class Command(NamedTuple):
    """A message from an ingress to a replica. One with only a `backlog` is a heartbeat."""

    add: Sequence[Request] = ()
    abort: Sequence[str] = ()
    backlog: int | None = None
    """This replica's share of the tokens that wait in the ingress, which autoscaling counts."""


class OtherModel:
    """A replica's only reply to an ingress that serves another model, as happens in an update."""


StreamMessage = OtherModel | Capacity | list[Output] | UnavailableError
"""What a replica sends on a stream, which begins with `OtherModel` or `Capacity`.

An error is sent as a value, because Serve would log a traceback for one that was raised.
"""


class ReplicaLostError(Exception):
    """The connection to a replica has ended, so its requests must resume elsewhere."""

    def __init__(self, reason: str, *, blameless: bool = False, node: str = "") -> None:
        super().__init__(reason)
        self.blameless = blameless
        """Whether it is known that no request caused it."""
        self.node = node


class Transport(Protocol):
    """A connection to one replica."""

    answers: int
    """The number of batches of commands that the replica has acknowledged."""

    def stream(self, stream_id: str) -> AsyncGenerator[StreamMessage, None]:
        """Yield the replica's messages until the caller closes this, or raise ReplicaLostError."""

    def send(self, stream_id: str, command: Command) -> None:
        """Send a command. Commands arrive in order, and the stream fails if one is
        undeliverable.
        """

    async def ask(self, method: str) -> Any:
        """Call the replica's method of that name, such as `metrics`, and return its result."""


class _InFlight(NamedTuple):
    group: RequestGroup
    waited: float
    """The seconds that the request waited in the ingress."""


class ReplicaClient:
    """Tracks the requests that this ingress has on one replica, while one stream lasts."""

    def __init__(self, stream_id: str, transport: Transport, capacity: Capacity) -> None:
        self._stream_id = stream_id
        self.transport = transport
        self.capacity = capacity
        self.in_flight: dict[str, _InFlight] = {}
        """Maps the id of each request on the replica to its call."""
        self.groups: Counter[RequestGroup] = Counter()
        """The number of requests in flight for each call."""
        self.calls_by_key: Counter[str] = Counter()
        self.missed_heartbeats = 0
        self._answers = -1
        self._unsent: list[Request] = []

    def add(self, group: RequestGroup, request: Request) -> None:
        """Assign a request to this replica. The next `flush` sends it."""
        self.in_flight[request.id] = _InFlight(group, time.monotonic() - group.started)
        if group not in self.groups:
            self.calls_by_key[request.key_id] += 1
        self.groups[group] += 1
        self._unsent.append(request)

    def flush(self) -> None:
        if self._unsent:
            self.transport.send(self._stream_id, Command(add=self._unsent))
            self._unsent = []

    def abort(self, group: RequestGroup) -> None:
        if group in self.groups:
            own = [request_id for request_id in group.unfinished if request_id in self.in_flight]
            for request_id in own:
                self._forget(request_id)
            self.transport.send(self._stream_id, Command(abort=own))

    def deliver(self, outputs: list[Output]) -> None:
        """Give each output to its call, adding the wait in this ingress to the output's
        latencies.
        """
        for output in outputs:
            if output.request_id not in self.in_flight:  # The request has been aborted.
                continue
            group, waited = self.in_flight[output.request_id]
            if output.first_token_seconds is not None:
                output.first_token_seconds += waited
            if output.queue_seconds is not None:
                output.queue_seconds += waited
            group.put([output])
            if output.request_id not in group.unfinished:
                self._forget(output.request_id)

    def heartbeat(self, backlog: int) -> None:
        """Send a heartbeat, and count a miss if the replica has not answered since the last one.

        Misses are counted instead of timed, so that a pause in the ingress is not blamed on the
        replica.
        """
        is_silent = self.transport.answers == self._answers
        self.missed_heartbeats = self.missed_heartbeats + 1 if is_silent else 0
        self._answers = self.transport.answers
        self.transport.send(self._stream_id, Command(backlog=backlog))

    def _forget(self, request_id: str) -> None:
        group = self.in_flight.pop(request_id).group
        count_down(self.groups, group)
        if group not in self.groups:
            count_down(self.calls_by_key, group.first.key_id)


def count_down(counts: Counter[Any], key: object, amount: int = 1) -> None:
    """Subtract from a count, and delete it at zero."""
    counts[key] -= amount
    if not counts[key]:
        del counts[key]


_Batcher = Callable[[tuple["RayTransport", str, Command]], Awaitable[None]]


class RayTransport:
    """A `Transport` over Ray's calls, in which `@serve.batch` gathers the commands."""

    # Serve never ends a batched function's task, so a closed stream's batcher is reused.
    _spare: ClassVar[list[_Batcher]] = []

    def __init__(self, replica: RunningReplica, fingerprint: str) -> None:
        self._replica = replica
        self._fingerprint = fingerprint
        self.answers = 0
        self._sending: set[asyncio.Future[None]] = set()
        self._batchers: dict[str, _Batcher] = {}
        self._interruptions: dict[str, asyncio.Timeout] = {}

    async def stream(self, stream_id: str) -> AsyncGenerator[StreamMessage, None]:
        batcher = self._spare.pop() if self._spare else _new_batcher()
        node = self._replica.node_id
        messages = call_replica(self._replica, "stream", stream_id, self._fingerprint, stream=True)
        try:
            async with asyncio.timeout(None) as interruption:
                self._batchers[stream_id] = batcher
                self._interruptions[stream_id] = interruption
                while message := await anext(messages, None):
                    yield pickle.loads(message)
            raise ReplicaLostError("its stream of outputs ended")
        except TimeoutError:
            raise ReplicaLostError("its replica could not be reached", node=node) from None
        except RayError as error:
            preempted = isinstance(error, RayActorError) and error.preempted
            raise ReplicaLostError("its replica died", blameless=preempted, node=node) from None
        finally:
            del self._batchers[stream_id], self._interruptions[stream_id]
            messages.cancel()
            unsent = asyncio.gather(*self._sending, return_exceptions=True)
            unsent.add_done_callback(lambda _: self._spare.append(batcher))

    def send(self, stream_id: str, command: Command) -> None:
        if batcher := self._batchers.get(stream_id):
            sending = asyncio.ensure_future(batcher((self, stream_id, command)))
            self._sending.add(sending)
            sending.add_done_callback(self._sending.discard)

    async def ask(self, method: str) -> Any:
        return await call_replica(self._replica, method).get_async()

    async def send_batch(self, stream_id: str, commands: list[Command]) -> None:
        try:
            await call_replica(
                self._replica, "submit", stream_id, pickle.dumps(commands)
            ).get_async()
            self.answers += 1
        except RayError:
            interruption = self._interruptions.get(stream_id)
            if interruption and not interruption.expired():
                # The stream gets a second to fail by itself, since its error names the cause.
                interruption.reschedule(asyncio.get_running_loop().time() + 1)


def _new_batcher() -> _Batcher:
    """Return a `@serve.batch` function that sends commands to a replica.

    The commands that arrive during one Ray call all go in the next.
    """

    @serve.batch(max_batch_size=MOST_COMMANDS, batch_wait_timeout_s=0)
    async def commands(items: list[tuple[RayTransport, str, Command]]) -> list[None]:
        transport, stream_id, _ = items[0]
        await transport.send_batch(stream_id, [command for _, _, command in items])
        return [None] * len(items)

    return commands
