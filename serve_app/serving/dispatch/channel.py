"""The replicas as Ray Serve offers them: who they are, and a channel to each."""

import asyncio
import pickle
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextvars import Context
from typing import Any, ClassVar

from ray import serve
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import RunningReplica

from serve_app.cluster.ray_compat import call_replica
from serve_app.errors import UnavailableError
from serve_app.serving.dispatch.dispatcher import Dispatcher
from serve_app.serving.dispatch.feeds import HEARTBEAT_SECONDS, News, Order
from serve_app.serving.dispatch.link import ReplicaLostError

MOST_ORDERS = 512
_SECONDS_BETWEEN_WAKINGS = 0.25
_watchers: list[Callable[[list[RunningReplica]], None]] = []
"""Serve makes the router itself, so the one ingress of a process is found here."""
_Gatherer = Callable[[tuple["ReplicaChannel", str, Order]], Awaitable[None]]


async def keep_connected(dispatcher: Dispatcher, replicas: DeploymentHandle[Any]) -> None:
    """Tell the dispatcher of the replicas, them that we are alive, and Serve when one is wanted."""
    loop = asyncio.get_running_loop()

    def watch(running: list[RunningReplica]) -> None:
        members = {replica.replica_id.unique_id: ReplicaChannel(replica) for replica in running}
        loop.call_soon_threadsafe(dispatcher.set_members, members, context=Context())

    async def wake_when_stranded() -> None:
        while await dispatcher.stranded.wait():
            try:
                await wake.remote()
            except DeploymentUnavailableError:
                problem = "no replica could be started; the server's log says why"
                dispatcher.give_up_waiting(UnavailableError(problem))
            except RayError:
                pass  # That replica died; the next call waits for another.
            await asyncio.sleep(_SECONDS_BETWEEN_WAKINGS)

    _watchers.append(watch)
    wake = replicas.options(method_name="wake")  # Which starts the router.
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(wake_when_stranded())
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            dispatcher.heartbeat()


def replicas_changed(running: list[RunningReplica]) -> None:
    for watch in _watchers:
        watch(running)


class ReplicaChannel:
    # Serve never ends a batched function's task, so a closed link's serves the next.
    _spare: ClassVar[list[_Gatherer]] = []

    def __init__(self, replica: RunningReplica) -> None:
        self._replica = replica
        self._sending: set[asyncio.Future[None]] = set()
        self._open: dict[str, tuple[_Gatherer, asyncio.Timeout]] = {}

    async def feed(self, link: str) -> AsyncGenerator[News, None]:
        gather = self._spare.pop() if self._spare else _new_gatherer()
        messages = call_replica(self._replica, "feed", link, stream=True)
        try:
            async with asyncio.timeout(None) as broken:
                self._open[link] = (gather, broken)
                while message := await anext(messages, None):
                    yield pickle.loads(message)
            raise ReplicaLostError("its feed ended")
        except TimeoutError:
            raise ReplicaLostError("its replica could not be reached") from None
        except RayError as error:
            preempted = isinstance(error, RayActorError) and error.preempted
            raise ReplicaLostError("its replica died", blameless=preempted) from None
        finally:
            del self._open[link]
            messages.cancel()
            unsent = asyncio.gather(*self._sending, return_exceptions=True)
            unsent.add_done_callback(lambda _: self._spare.append(gather))

    def send(self, link: str, order: Order) -> None:
        if link in self._open:
            gather, _ = self._open[link]
            sending = asyncio.ensure_future(gather((self, link, order)))
            self._sending.add(sending)
            sending.add_done_callback(self._sending.discard)

    async def deliver(self, link: str, orders: list[Order]) -> None:
        try:
            await call_replica(self._replica, "submit", link, pickle.dumps(orders)).get_async()
        except RayError:
            if link in self._open and not (broken := self._open[link][1]).expired():
                # The feed has a second in which to tell the cause.
                broken.reschedule(asyncio.get_running_loop().time() + 1)


def _new_gatherer() -> _Gatherer:
    """Whatever arrives while one call to the replica is under way goes in the next."""

    @serve.batch(max_batch_size=MOST_ORDERS, batch_wait_timeout_s=0)
    async def orders(items: list[tuple[ReplicaChannel, str, Order]]) -> list[None]:
        channel, link, _ = items[0]
        await channel.deliver(link, [order for _, _, order in items])
        return [None] * len(items)

    return orders
