"""A connection through a Ray Serve handle. `serving/handle_calls.py` has the other end.

A Ray call costs more than a short request does, so all the requests that are made in one pass of
the event loop share one call, and their replies share its stream.
"""

import asyncio
import copy
import secrets
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from typing import Any

from serve_app.client.connection import Reply
from serve_app.errors import first_line
from serve_app.protocol.calls.wire import HandleReply, HandleRequest

_SECONDS_TO_CLOSE = 2
_Inbox = asyncio.Queue[HandleReply | ConnectionError]


class HandleConnection:
    """Sends requests to the ingresses behind a handle, many in each Ray call."""

    def __init__(self, handle: Any, timeout: float) -> None:
        # A handle may be tied to the event loop that first used it, and a copy is not.
        self._handle = copy.copy(handle)
        self._answer = self._handle.options(method_name="answer_requests", stream=True)
        self._timeout = timeout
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
            if self._inboxes.pop(request_id, None) and not self._unsent.pop(request_id, None):
                if not self._unwanted:
                    self._start(self._send_aborts())
                self._unwanted.append(request_id)

    async def close(self) -> None:
        """Abort the requests in flight, and stop following Serve's list of ingresses."""
        self._unsent.clear()
        self._fail(list(self._inboxes), "the client was closed")
        for task in self._tasks:
            task.cancel()
        with suppress(Exception):  # Ray may have been shut down already.
            async with asyncio.timeout(_SECONDS_TO_CLOSE):
                await asyncio.gather(*self._tasks, return_exceptions=True)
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
            if requests:
                await self._receive(self._answer.remote(list(map(tuple, requests.values()))))
        except Exception as error:  # These are Ray's errors, and this package does not import Ray.
            cause = first_line(getattr(error, "cause", None) or error)
        self._fail(list(requests), cause)

    async def _receive(self, replies: Any) -> None:
        """Deliver the parts that one Ray call yields. Cancelling this aborts all its requests."""
        try:
            async for parts in replies:
                for part in map(HandleReply._make, parts):
                    self._deliver(part)
        except asyncio.CancelledError:
            replies.cancel()
            raise

    def _deliver(self, part: HandleReply) -> None:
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
        with suppress(Exception):  # An ingress that cannot be reached has lost them anyway.
            told = self._handle.broadcast("abort_requests", unwanted)
            await told.results_async(return_exceptions=True)
