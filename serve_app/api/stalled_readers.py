"""Disconnects a client that has stopped reading, so that its reply is not buffered for ever."""

import asyncio
import logging
import socket
from contextlib import suppress

from starlette.types import Message, Receive, Send

logger = logging.getLogger("serve_app.api")

_SECONDS_TO_CLOSE = 30


class TimedReader:
    """Wraps ASGI's `receive` and `send`, and reports a disconnect if a send blocks too long.

    Only the process that holds the client's socket sees a send block, so this wrapper must run
    there: in an ingress, or in Serve's Python proxy.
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
            logger.warning(
                "id=%r stopped reading its reply, and was disconnected", self._request_id
            )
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
    """Make Linux drop a stalled connection shortly after `timeout` seconds.

    Closing the socket is not enough, because a close waits for the client to read what is buffered.
    """
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        milliseconds = min(int((timeout + _SECONDS_TO_CLOSE) * 1000), 2**31 - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
