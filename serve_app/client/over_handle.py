"""A connection through a Ray Serve handle. `serving/handle_calls.py` has the other end.

Even an empty Ray call costs twice the CPU time of an HTTP request. So the handle only chooses an
ingress, and the requests go over one socket to that ingress. Serve's router chooses again every
second, which spreads the clients over the ingresses and moves them on in an update.

Where the socket cannot be used, the requests of each pass of the event loop share a streaming Ray
call. So do the requests that a dying or retiring ingress had not begun to answer.
"""

import asyncio
import copy
import secrets
import sys
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from serve_app.client.connection import Reply
from serve_app.client.handle_socket import HandleSocket
from serve_app.errors import first_line
from serve_app.protocol.calls.handle_wire import HandleReply, HandleRequest

_SECONDS_TO_CLOSE = 2
_SECONDS_BETWEEN_CHOICES = 1


@dataclass
class _Pending:
    """A request whose reply is incomplete."""

    request: HandleRequest
    inbox: asyncio.Queue[HandleReply | ConnectionError] = field(default_factory=asyncio.Queue)
    has_begun: bool = False
    """Whether any part of the reply has arrived."""


class HandleConnection:
    """Sends requests to the ingresses behind a handle."""

    def __init__(self, handle: Any, timeout: float) -> None:
        # A handle may be tied to the event loop that first used it, and a copy is not.
        self._handle = copy.copy(handle)
        self._answer = self._handle.options(method_name="answer_requests", stream=True)
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._pending: dict[str, _Pending] = {}
        self._unsent: dict[str, None] = {}
        """The ids of the requests to send next, as an ordered set."""
        self._unwanted: list[str] = []
        """The ids of the abandoned requests that went by a Ray call."""
        self._sockets: dict[HandleSocket, asyncio.Task[None]] = {}
        """Maps each open socket to the task that reads it. At most one socket takes requests."""
        self._choosing: asyncio.Task[None] | None = None
        self._chosen_at = 0.0
        self._could_connect = True
        self._tasks: set[asyncio.Task[None]] = set()
        """The Ray calls in flight."""

    @asynccontextmanager
    async def request(self, method: str, path: str, body: bytes) -> AsyncIterator[Reply]:
        request_id = secrets.token_hex(16)
        pending = _Pending(HandleRequest(request_id, method, path, body))
        self._pending[request_id] = pending
        if not self._unsent:
            self._start(self._send_requests())
        self._unsent[request_id] = None
        try:
            first = await self._next_part(pending)
            yield Reply(first.status, first.retry_after, self._chunks(first, pending))
        finally:
            # The garbage collector may close a dropped stream from any thread.
            if request_id in self._pending and not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self._abandon, request_id)

    async def close(self) -> None:
        """Abort the requests in flight, and stop following Serve's list of ingresses."""
        for request_id, pending in list(self._pending.items()):
            pending.inbox.put_nowait(ConnectionError("the client was closed"))
            self._abandon(request_id)
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_CLOSE if _is_ray_connected() else 0):
                await asyncio.gather(*self._tasks, return_exceptions=True)
        for socket, reading in self._sockets.items():
            socket.retire()
            reading.cancel()
        await asyncio.gather(*self._sockets.values(), return_exceptions=True)
        if _is_ray_connected():
            await self._handle.shutdown_async()

    async def _chunks(self, part: HandleReply, pending: _Pending) -> AsyncIterator[bytes]:
        yield part.body
        while not part.is_last:
            part = await self._next_part(pending)
            yield part.body

    async def _next_part(self, pending: _Pending) -> HandleReply:
        async with asyncio.timeout(self._timeout):
            part = await pending.inbox.get()
        if isinstance(part, ConnectionError):
            raise part
        return part

    def _start(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # Serve cancels the handle calls of an HTTP request whose client hangs up. The empty context
        # keeps that from cancelling a Ray call that other requests share.
        task = asyncio.create_task(coroutine, context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    @property
    def _socket(self) -> HandleSocket | None:
        return next((socket for socket in self._sockets if socket.takes_requests), None)

    async def _send_requests(self) -> None:
        """Send the unsent requests. They wait for a socket unless the last try at one failed."""
        if _is_ray_connected():
            must_wait = self._could_connect and not self._socket
            if must_wait or time.monotonic() > self._chosen_at + _SECONDS_BETWEEN_CHOICES:
                self._choosing = self._choosing or self._start(self._choose_ingress())
                if must_wait:
                    await asyncio.wait([self._choosing])
        request_ids, self._unsent = list(self._unsent), {}
        if _is_ray_connected() and (socket := self._socket):
            for request_id in request_ids:
                socket.send(self._pending[request_id].request)
        else:
            await self._send_by_ray(request_ids)

    async def _choose_ingress(self) -> None:
        """Have Serve's router choose an ingress, and connect to it if it is not the last one."""
        try:
            address = await self._handle.socket_address.remote()
            if address and not (self._socket and self._socket.address == address):
                socket = await HandleSocket.connect(address)
                for earlier in self._sockets:
                    earlier.retire()
                reading = asyncio.create_task(socket.receive(self._deliver, self._recover))
                reading.add_done_callback(partial(self._sockets.pop, socket))
                self._sockets[socket] = reading
        except Exception:  # If the ingress itself is at fault, the requests' Ray call will say so.
            pass
        finally:
            self._choosing, self._chosen_at = None, time.monotonic()
            self._could_connect = self._socket is not None

    async def _send_by_ray(self, request_ids: list[str]) -> None:
        batch = [tuple(self._pending[one].request) for one in request_ids if one in self._pending]
        cause = "the ingress ended the call before its reply"
        try:
            if not _is_ray_connected():
                cause = "Ray has been shut down in this process"
            elif batch:
                await self._call(batch)
        except Exception as error:  # These are Ray's errors, and this package does not import Ray.
            cause = first_line(getattr(error, "cause", None) or error)
        self._fail(request_ids, cause)

    async def _call(self, batch: list[tuple[Any, ...]]) -> None:
        replies = self._answer.remote(batch)
        try:
            async for parts in replies:
                for part in parts:
                    self._deliver(HandleReply._make(part))
        except asyncio.CancelledError:
            if _is_ray_connected():
                replies.cancel()  # The call may still be waiting in the router for an ingress.
            raise

    def _deliver(self, part: HandleReply) -> None:
        if pending := self._pending.get(part.request_id):
            pending.has_begun = True
            pending.inbox.put_nowait(part)
            if part.is_last:
                del self._pending[part.request_id]

    def _recover(self, request_ids: list[str]) -> None:
        """Send the requests that a socket has lost again, or fail those whose reply had begun."""
        begun = [one for one in request_ids if self._pending[one].has_begun]
        self._fail(begun, "the connection to the ingress was lost")
        if len(begun) < len(request_ids):
            self._start(self._send_by_ray(request_ids))

    def _fail(self, request_ids: list[str], cause: str) -> None:
        for request_id in request_ids:
            if pending := self._pending.pop(request_id, None):
                pending.inbox.put_nowait(ConnectionError(cause))

    def _abandon(self, request_id: str) -> None:
        if not self._pending.pop(request_id, None):
            return
        if request_id in self._unsent:
            del self._unsent[request_id]
        elif not any(socket.abort(request_id) for socket in self._sockets):
            if not self._unwanted:
                self._start(self._send_aborts())
            self._unwanted.append(request_id)

    async def _send_aborts(self) -> None:
        """Tell every ingress which requests to abort, since only Serve knows which one has each."""
        unwanted, self._unwanted = self._unwanted, []
        if _is_ray_connected():
            with suppress(Exception):  # An ingress that cannot be reached has lost them anyway.
                told = self._handle.broadcast("abort_requests", unwanted)
                await told.results_async(return_exceptions=True)


def _is_ray_connected() -> bool:
    """Return False after `ray.shutdown`, when any further Ray call would start a new Ray."""
    return bool(sys.modules["ray"].is_initialized())
