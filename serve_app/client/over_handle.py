"""A connection through a Ray Serve handle. `serving/handle_calls.py` has the other end.

A Ray call costs more than a short request does, so all the requests that are made in one pass of
the event loop share one call, and their replies share its stream.

Serve's router and its streaming call cost more again. So a request that has no others to share with
goes by a plain Ray call to the ingress that the router chose last. The router chooses again every
second, which spreads the clients over the ingresses and moves them on in an update.
"""

import asyncio
import copy
import math
import secrets
import sys
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from typing import Any

from serve_app.client.connection import Reply
from serve_app.errors import first_line
from serve_app.protocol.calls.wire import HandleReply, HandleRequest

_SECONDS_TO_CLOSE = 2
_SECONDS_TO_KEEP_A_LINE = 1
_Inbox = asyncio.Queue[HandleReply | ConnectionError]


class HandleConnection:
    """Sends requests to the ingresses behind a handle, many in each Ray call."""

    def __init__(self, handle: Any, timeout: float) -> None:
        # A handle may be tied to the event loop that first used it, and a copy is not.
        self._handle = copy.copy(handle)
        self._answer = self._handle.options(method_name="answer_requests", stream=True)
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._line: Any = None
        """The `DirectLine` to an ingress, or None while it is being fetched."""
        self._line_expires = 0.0
        self._unsent: dict[str, HandleRequest] = {}
        self._unwanted: list[str] = []
        self._inboxes: dict[str, _Inbox] = {}
        """Maps the id of each request whose reply is incomplete to the queue of its parts."""
        self._tasks: set[asyncio.Task[None]] = set()
        """The Ray calls in flight, for requests and for aborts."""

    @asynccontextmanager
    async def request(self, method: str, path: str, body: bytes) -> AsyncIterator[Reply]:
        request_id = secrets.token_hex(16)
        inbox = self._inboxes[request_id] = _Inbox()
        if not self._unsent:
            self._start(self._send_requests())
        self._unsent[request_id] = HandleRequest(request_id, method, path, body)
        try:
            first = await self._next_part(inbox)
            yield Reply(first.status, first.retry_after, self._chunks(first, inbox))
        finally:
            # The garbage collector may close a dropped stream from any thread.
            if request_id in self._inboxes and not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self._abandon, request_id)

    def _abandon(self, request_id: str) -> None:
        if self._inboxes.pop(request_id, None) and not self._unsent.pop(request_id, None):
            if not self._unwanted:
                self._start(self._send_aborts())
            self._unwanted.append(request_id)

    async def close(self) -> None:
        """Abort the requests in flight, and stop following Serve's list of ingresses."""
        self._unsent.clear()
        self._unwanted += self._inboxes
        self._fail(list(self._inboxes), "the client was closed")
        if _is_ray_connected():
            with suppress(TimeoutError):
                async with asyncio.timeout(_SECONDS_TO_CLOSE):
                    await asyncio.gather(self._send_aborts(), *self._tasks, return_exceptions=True)
            await self._handle.shutdown_async()

    async def _chunks(self, part: HandleReply, inbox: _Inbox) -> AsyncIterator[bytes]:
        yield part.body
        while not part.is_last:
            part = await self._next_part(inbox)
            yield part.body

    async def _next_part(self, inbox: _Inbox) -> HandleReply:
        async with asyncio.timeout(self._timeout):
            part = await inbox.get()
        if isinstance(part, ConnectionError):
            raise part
        return part

    def _start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        # Serve cancels the handle calls of an HTTP request whose client hangs up. The empty context
        # keeps that from cancelling a Ray call that other requests share.
        task = asyncio.create_task(coroutine, context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _send_requests(self) -> None:
        requests, self._unsent = self._unsent, {}
        cause = "the ingress ended the call before its reply"
        try:
            if not _is_ray_connected():
                cause = "Ray has been shut down in this process"
            elif requests and not (
                len(requests) == 1 and await self._send_directly(*requests.values())
            ):
                await self._send_by_router(list(requests.values()))
        except Exception as error:  # These are Ray's errors, and this package does not import Ray.
            cause = first_line(getattr(error, "cause", None) or error)
        self._fail(list(requests), cause)

    async def _send_by_router(self, requests: list[HandleRequest]) -> None:
        replies = self._answer.remote(list(map(tuple, requests)))
        try:
            async for parts in replies:
                self._deliver(parts)
        except asyncio.CancelledError:
            if _is_ray_connected():
                replies.cancel()  # The call may still be waiting in the router for an ingress.
            raise

    async def _send_directly(self, request: HandleRequest) -> bool:
        """Send a request by the direct line. Return False if it must go by the router instead."""
        if time.monotonic() > self._line_expires:
            self._line, self._line_expires = None, math.inf
            self._start(self._fetch_line())
        if (line := self._line) is None:
            return False
        try:
            self._deliver(await line.call("begin_request", tuple(request)))
        except Exception:  # That ingress has gone, and none of the reply was delivered.
            self._line = None
            return request.request_id not in self._inboxes
        if request.request_id in self._inboxes:
            async for parts in line.stream("follow_request", request.request_id):
                self._deliver(parts)
        return True

    async def _fetch_line(self) -> None:
        with suppress(Exception):  # The requests that go by the router will report the fault.
            self._line = await self._handle.direct_line.remote()
        self._line_expires = time.monotonic() + _SECONDS_TO_KEEP_A_LINE

    def _deliver(self, parts: list[Any]) -> None:
        for part in map(HandleReply._make, parts):
            if inbox := self._inboxes.get(part.request_id):
                inbox.put_nowait(part)
                if part.is_last:
                    del self._inboxes[part.request_id]

    def _fail(self, request_ids: list[str], cause: str) -> None:
        for request_id in request_ids:
            if inbox := self._inboxes.pop(request_id, None):
                inbox.put_nowait(ConnectionError(cause))

    async def _send_aborts(self) -> None:
        """Tell every ingress which requests to abort, since only Serve knows which one has each."""
        unwanted, self._unwanted = self._unwanted, []
        if unwanted and _is_ray_connected():
            with suppress(Exception):  # An ingress that cannot be reached has lost them anyway.
                told = self._handle.broadcast("abort_requests", unwanted)
                await told.results_async(return_exceptions=True)


def _is_ray_connected() -> bool:
    """Return False after `ray.shutdown`, when any further Ray call would start a new Ray."""
    return bool(sys.modules["ray"].is_initialized())
