"""A socket to one ingress, for a Serve handle. `serving/handle_socket.py` has the other end."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Self

from serve_app.protocol.calls.handle_wire import (
    ABORT,
    DROPPED,
    FramedStream,
    HandleReply,
    HandleRequest,
    SocketAddress,
)

_SECONDS_TO_CONNECT = 2


class HandleSocket:
    """Sends any number of concurrent requests to one ingress, and receives their replies."""

    def __init__(self, address: SocketAddress, stream: FramedStream) -> None:
        self.address = address
        self.takes_requests = True
        self._stream = stream
        self._unfinished: set[str] = set()

    @classmethod
    async def connect(cls, address: SocketAddress) -> Self:
        """Connect and exchange the secrets. Raise OSError or EOFError if that fails."""
        async with asyncio.timeout(_SECONDS_TO_CONNECT):
            reader, writer = await asyncio.open_connection(address.host, address.port)
            try:
                writer.write(address.client_secret)
                secret = await reader.readexactly(len(address.ingress_secret))
                if not secrets.compare_digest(secret, address.ingress_secret):
                    raise ConnectionError("another program answered at the ingress's address")
            except BaseException:
                writer.close()
                raise
        return cls(address, FramedStream(reader, writer))

    def send(self, request: HandleRequest) -> None:
        self._unfinished.add(request.request_id)
        self._stream.write(request)

    def abort(self, request_id: str) -> bool:
        """Abort a request, or return False if it is not in flight on this socket."""
        if request_id not in self._unfinished:
            return False
        self._stream.write(HandleRequest(request_id, ABORT))
        self._forget(request_id)
        return True

    def retire(self) -> None:
        """Take no more requests, and close once those in flight have ended."""
        self.takes_requests = False
        if not self._unfinished:
            self._stream.close()

    async def receive(
        self, deliver: Callable[[HandleReply], None], recover: Callable[[list[str]], None]
    ) -> None:
        """Pass the replies' parts to `deliver` until the socket closes.

        `recover` is given the ids of the requests whose replies will not be completed.
        """
        with closing(self._stream), suppress(EOFError, OSError):
            while True:
                part = HandleReply._make(await self._stream.read())
                if part.request_id not in self._unfinished:
                    continue
                if part.status == DROPPED:
                    self.takes_requests = False
                    self._forget(part.request_id)
                    recover([part.request_id])
                else:
                    deliver(part)
                    if part.is_last:
                        self._forget(part.request_id)
        self.takes_requests = False
        lost, self._unfinished = self._unfinished, set()
        recover(list(lost))

    def _forget(self, request_id: str) -> None:
        self._unfinished.remove(request_id)
        if not self.takes_requests:
            self.retire()
