"""Runs requests on the replicas, and resumes them from the tokens already sent if one is lost."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Any

import grpc
from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from serve_app.errors import RequestError, UnavailableError
from serve_app.protocol.messages import Event, Request, Unfinished
from serve_app.serving.fleet import Fleet
from serve_app.serving.metrics import IngressMetrics
from serve_app.serving.replica import EngineDown
from serve_app.serving.routing import prefix_keys

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25
_SECONDS_TO_NOTICE = 2
_SECONDS_FOR_RECOVERY = 120


class _ReplicaLostError(Exception):
    """The replica went down while it had the requests, which may be why."""


class Ledger(Unfinished):
    """Also keeps the tokens that the caller has been given."""

    def __init__(self, requests: Sequence[Request]) -> None:
        super().__init__(requests)
        self._sent: dict[str, tuple[Request, list[Event]]] = {r.id: (r, []) for r in requests}

    def note(self, event: Event) -> None:
        super().note(event)
        self._sent[event.request_id][1].append(event)

    def remaining(self) -> list[Request]:
        return [request.after(sent) for request, sent in map(self._sent.__getitem__, self)]


class Dispatcher:
    def __init__(
        self,
        replicas: DeploymentHandle[Any],
        fleet: Fleet,
        metrics: IngressMetrics,
        max_resumes: int,
    ) -> None:
        self._generate = replicas.options(method_name="generate", stream=True)
        self._fleet, self._metrics, self._max_resumes = fleet, metrics, max_resumes
        self._last_try = asyncio.Lock()

    async def run(self, requests: Sequence[Request]) -> AsyncGenerator[list[Event], None]:
        ledger = Ledger(requests)
        for losses in range(self._max_resumes + 1):
            try:
                async with AsyncExitStack() as stack:
                    if losses > 1:
                        await self._quarantine(stack, last=losses == self._max_resumes)
                    attempt = await stack.enter_async_context(aclosing(self._attempt(ledger)))
                    async for events in attempt:
                        yield events
                return
            except _ReplicaLostError as error:
                if losses < self._max_resumes:
                    logger.warning("id=%s is resumed: %s", requests[0].id, error)
                    self._metrics.resumes.inc()
        raise UnavailableError(
            f"the request lost its replica {self._max_resumes + 1} time(s), and was given up"
        )

    async def _quarantine(self, stack: AsyncExitStack, *, last: bool) -> None:
        """A request that was on two lost replicas may be what kills them.

        It does not get the last replica standing while others restart. Last tries take turns,
        so that requests which only shared its replicas do not go down with it.
        """
        if last:
            await stack.enter_async_context(self._last_try)
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_FOR_RECOVERY):
                await asyncio.sleep(0 if last else _SECONDS_TO_NOTICE)
                while (census := await self._fleet.census()).starting and census.running < 2:
                    await asyncio.sleep(_RETRY_SECONDS)

    async def _attempt(self, ledger: Ledger) -> AsyncGenerator[list[Event], None]:
        """Until a replica has accepted the requests and then finished or failed them."""
        while ledger:
            requests = ledger.remaining()
            replies: Any = self._generate.remote(requests, prefix=prefix_keys(requests[0]))
            try:
                while isinstance(reply := await _next_reply(replies), list):
                    for event in reply:
                        ledger.note(event)
                    yield reply
                    if not ledger:
                        return
            finally:
                if ledger:
                    replies.cancel()
            if isinstance(reply, RequestError):
                raise reply
            if reply.accepted:
                raise _ReplicaLostError(reply.reason)
            await asyncio.sleep(_RETRY_SECONDS)  # Until the health check takes that replica out.


async def _next_reply(replies: Any) -> list[Event] | RequestError | EngineDown:
    try:
        reply: list[Event] | RequestError | EngineDown = await anext(replies)
    except DeploymentUnavailableError:
        raise UnavailableError("no replica could be started; the server's log says why") from None
    except (RayActorError, grpc.RpcError, StopAsyncIteration):
        return EngineDown("its replica died", accepted=True)
    return reply
