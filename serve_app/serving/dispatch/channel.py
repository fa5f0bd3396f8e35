"""A channel to one replica, over Ray's calls."""

import asyncio
import pickle
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, ClassVar

from ray import serve
from ray.exceptions import RayActorError, RayError
from ray.serve.request_router import RunningReplica

from serve_app.cluster.ray_compat import call_replica
from serve_app.serving.dispatch.feeds import News, Order
from serve_app.serving.dispatch.link import ReplicaLostError

MOST_ORDERS = 512
_Gatherer = Callable[[tuple["ReplicaChannel", str, Order]], Awaitable[None]]


class ReplicaChannel:
    # Serve never ends a batched function's task, so a closed link's serves the next.
    _spare: ClassVar[list[_Gatherer]] = []

    def __init__(self, replica: RunningReplica, model: str) -> None:
        self._replica, self._model = replica, model
        self.answers = 0
        self._sending: set[asyncio.Future[None]] = set()
        self._open: dict[str, tuple[_Gatherer, asyncio.Timeout]] = {}

    async def feed(self, link: str) -> AsyncGenerator[News, None]:
        gather = self._spare.pop() if self._spare else _new_gatherer()
        messages = call_replica(self._replica, "feed", link, self._model, stream=True)
        try:
            async with asyncio.timeout(None) as broken:
                self._open[link] = (gather, broken)
                while message := await anext(messages, None):
                    yield pickle.loads(message)
            raise ReplicaLostError("its feed ended")
        except TimeoutError:
            node = self._replica.node_id
            raise ReplicaLostError("its replica could not be reached", node=node) from None
        except RayError as error:
            preempted = isinstance(error, RayActorError) and error.preempted
            node = self._replica.node_id
            raise ReplicaLostError("its replica died", blameless=preempted, node=node) from None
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

    async def ask(self, method: str) -> Any:
        return await call_replica(self._replica, method).get_async()

    async def deliver(self, link: str, orders: list[Order]) -> None:
        try:
            await call_replica(self._replica, "submit", link, pickle.dumps(orders)).get_async()
            self.answers += 1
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
