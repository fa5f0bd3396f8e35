"""The interface of a connection to a server, which is over HTTP or over a Serve handle."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol


class Reply(NamedTuple):
    """A server's reply, whose body is still arriving."""

    status: int
    retry_after: str | None
    chunks: AsyncIterator[bytes]


class Connection(Protocol):
    """Sends requests to a server's HTTP application, from one event loop."""

    def request(self, method: str, path: str, body: bytes) -> AbstractAsyncContextManager[Reply]:
        """Send a request, and enter once its reply has begun. Leaving early aborts the request.

        This raises ConnectionError if the server cannot be reached or the reply breaks off, and
        TimeoutError if the server is silent for too long.
        """

    async def close(self) -> None: ...
