"""`Client` and `AsyncClient`, which call a server by its URL or by its Ray Serve handle.

`remote` splits, retries and resumes calls. It sends them through `over_http` or `over_handle`,
which uses `handle_socket`. `background` gives the blocking client an event loop of its own. None of
them imports torch or Ray.
"""

from typing import TYPE_CHECKING, Any

from serve_app.client import background
from serve_app.client.remote import RemoteTransport
from serve_app.interface.asynchronous import AsyncMethods
from serve_app.interface.blocking import BlockingMethods
from serve_app.settings.api import DEFAULT_URL

if TYPE_CHECKING:
    from ray.serve.handle import DeploymentHandle


class _Connected:
    _transport: RemoteTransport

    def __init__(
        self,
        url: "str | DeploymentHandle[Any]" = DEFAULT_URL,
        *,
        api_key: str | None = None,
        timeout: float = 600,
        retries: int = 3,
    ) -> None:
        """Connect, at the first call, to a server's URL or to a deployment's Serve handle.

        `api_key` defaults to GPTJ_API_KEY, and a handle needs none. `timeout` is the longest that
        the server may stay silent, in seconds. A call that meets a full or restarting server, or
        whose connection breaks, goes on from where it was, unless that fails `retries` times in
        a row.
        """
        self._transport = RemoteTransport(url, api_key, timeout, retries)


class Client(_Connected, BlockingMethods):
    """A connection to a gptj-serve server, with the methods of `LLM`."""

    _transport: RemoteTransport

    def status(self) -> dict[str, Any]:
        """Return the server's answer to GET /status."""
        return background.wait_for(self._transport.fetch("/status"))


class AsyncClient(_Connected, AsyncMethods):
    """A connection to a gptj-serve server, with the methods of `AsyncLLM`."""

    _transport: RemoteTransport

    async def status(self) -> dict[str, Any]:
        """Return the server's answer to GET /status."""
        return await self._transport.fetch("/status")
