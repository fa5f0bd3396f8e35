"""Cuts off a client that has stopped reading, so that its reply does not pile up for ever."""

import asyncio
import logging
import socket
from contextlib import suppress

from starlette.types import Message, Receive, Send

logger = logging.getLogger("serve_app.api")

_SECONDS_TO_CLOSE = 30


class TimedReader:
    """ASGI's `receive` and `send`, in which a client that takes nothing in time has hung up.

    It belongs wherever the client's socket is: in an ingress, or in Serve's Python proxy.
    """

    def __init__(
        self, receive: Receive, send: Send, timeout: float | None, request_id: str
    ) -> None:
        self._receive = receive
        self._send = send
        self._timeout = timeout
        self._request_id = request_id
        self.stalled = False
        self._receiving: asyncio.Timeout | None = None

    async def send(self, message: Message) -> None:
        if self.stalled:
            return
        try:
            async with asyncio.timeout(self._timeout):
                await self._send(message)
        except TimeoutError:
            logger.warning("id=%r stopped reading, and is cut off", self._request_id)
            self.stalled = True
            if self._receiving:
                self._receiving.reschedule(0)

    async def receive(self) -> Message:
        if not self.stalled:
            with suppress(TimeoutError):
                try:
                    async with asyncio.timeout(None) as self._receiving:
                        return await self._receive()
                finally:
                    self._receiving = None
        return {"type": "http.disconnect"}


def close_when_stalled(listener: socket.socket, timeout: float) -> None:
    """Have Linux drop such a connection afterwards. A close would wait for its client to read."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        milliseconds = min(int((timeout + _SECONDS_TO_CLOSE) * 1000), 2**31 - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
