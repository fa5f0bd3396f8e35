"""An ingress's socket for the holders of its Serve handle. `client/handle_socket.py` uses it.

The port is opened on the node's Ray address when a handle first asks for it. Only the handle gives
out the secret that a connection must begin with, so the port admits nobody whom Ray would refuse.
"""

import asyncio
import secrets
import socket
from contextlib import closing, suppress
from contextvars import Context
from functools import partial

from starlette.types import ASGIApp

from serve_app.cluster.ray_compat import uses_tls
from serve_app.protocol.calls.handle_wire import (
    ABORT,
    DROPPED,
    FramedStream,
    HandleReply,
    HandleRequest,
    SocketAddress,
)
from serve_app.serving.handle_calls import answer_request

_SECRET_BYTES = 32
_SECONDS_TO_SEND_THE_SECRET = 10


class HandleListener:
    """Accepts connections from a handle's clients, and runs their requests through `app`."""

    def __init__(self, app: ASGIApp, host: str) -> None:
        self._app = app
        self._host = host
        self._client_secret = secrets.token_bytes(_SECRET_BYTES)
        self._ingress_secret = secrets.token_bytes(_SECRET_BYTES)
        self._listening: asyncio.Task[asyncio.Server] | None = None
        self._connections: dict[FramedStream, asyncio.StreamWriter] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self._is_closing = False

    async def address(self) -> SocketAddress | None:
        """Return the address to connect to, or None if the client must use Ray's calls instead."""
        # The socket is not encrypted, so it must not take the place of Ray's calls if those are.
        if self._is_closing or uses_tls():
            return None
        # The empty context keeps later requests from being taken for parts of this Serve request.
        self._listening = self._listening or asyncio.create_task(self._listen(), context=Context())
        try:
            port = (await asyncio.shield(self._listening)).sockets[0].getsockname()[1]
        except OSError:  # Behind NAT, the node's Ray address is not one of its interfaces.
            return None
        return SocketAddress(self._host, port, self._client_secret, self._ingress_secret)

    async def close(self) -> None:
        """Drop new requests, which their clients send elsewhere, and finish the accepted ones."""
        self._is_closing = True
        await asyncio.gather(*self._answering, return_exceptions=True)
        for stream in self._connections:
            stream.close()
        sent = [writer.wait_closed() for writer in self._connections.values()]
        await asyncio.gather(*sent, return_exceptions=True)
        if self._listening:
            with suppress(OSError):
                (await self._listening).close()

    async def _listen(self) -> asyncio.Server:
        server = await asyncio.start_server(self._accept, self._host, 0)
        # A client whose machine is lost would otherwise keep its connection for ever.
        server.sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        return server

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(EOFError, OSError):
            async with asyncio.timeout(_SECONDS_TO_SEND_THE_SECRET):
                secret = await reader.readexactly(_SECRET_BYTES)
            if secrets.compare_digest(secret, self._client_secret):
                writer.write(self._ingress_secret)
                stream = FramedStream(reader, writer)
                self._connections[stream] = writer
                try:
                    await self._answer(stream)
                finally:
                    del self._connections[stream]

    async def _answer(self, stream: FramedStream) -> None:
        """Answer one client's requests until it disconnects, which aborts the unfinished ones."""
        unfinished: dict[str, asyncio.Task[None]] = {}

        def send(part: HandleReply) -> None:
            if part.is_last:
                unfinished.pop(part.request_id, None)
            stream.write(part)

        def ended(request_id: str, task: asyncio.Task[None]) -> None:
            self._answering.remove(task)
            if unfinished.pop(request_id, None):
                stream.write(HandleReply(request_id, DROPPED))

        try:
            while True:
                request = HandleRequest._make(await stream.read())
                if request.method == ABORT:
                    if task := unfinished.pop(request.request_id, None):
                        task.cancel()
                elif self._is_closing:
                    stream.write(HandleReply(request.request_id, DROPPED))
                else:
                    task = asyncio.create_task(answer_request(self._app, request, send))
                    task.add_done_callback(partial(ended, request.request_id))
                    unfinished[request.request_id] = task
                    self._answering.add(task)
        finally:
            for task in unfinished.values():
                task.cancel()
