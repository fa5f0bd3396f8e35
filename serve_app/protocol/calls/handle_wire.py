"""The messages between a Serve handle's client and an ingress, and their framing on a socket."""

import asyncio
import json
import struct
from typing import Any, NamedTuple

ABORT = "ABORT"
"""On a socket, a request with this method aborts the earlier request that had its id."""
DROPPED = 0
"""On a socket, this status says that the ingress will send no more of a reply."""
_LENGTHS = struct.Struct("!IQ")
"""A frame begins with the lengths of its two parts: the other fields as JSON, and the body."""


class HandleRequest(NamedTuple):
    """A request to the HTTP application."""

    request_id: str
    method: str
    path: str = ""
    body: bytes = b""


class HandleReply(NamedTuple):
    """The next part of the reply to a `HandleRequest`."""

    request_id: str
    status: int
    retry_after: str | None = None
    is_last: bool = False
    body: bytes = b""


class SocketAddress(NamedTuple):
    """Where an ingress listens, and the secret that each end of a connection sends first."""

    host: str
    port: int
    client_secret: bytes
    ingress_secret: bytes


class FramedStream:
    """Carries requests or replies over a socket, with one write for each pass of the event loop."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._unwritten: list[bytes] = []

    async def read(self) -> list[Any]:
        """Return the next message's fields. Raise EOFError or OSError if the socket has closed."""
        read = self._reader.readexactly
        head_length, body_length = _LENGTHS.unpack(await read(_LENGTHS.size))
        return [*json.loads(await read(head_length)), await read(body_length)]

    def write(self, message: HandleRequest | HandleReply) -> None:
        if not self._unwritten:
            asyncio.get_running_loop().call_soon(self._flush)
        head = json.dumps(message[:-1]).encode()
        self._unwritten += _LENGTHS.pack(len(head), len(message.body)), head, message.body

    def close(self) -> None:
        """Close the socket once everything that was written has been sent."""
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        pieces, self._unwritten = self._unwritten, []
        if not self._writer.is_closing():
            self._writer.write(b"".join(pieces))
