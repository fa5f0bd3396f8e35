"""An ingress's own HTTP server. Ingresses share one port, and Linux balances its connections."""

import asyncio
import os
import socket

import uvicorn
from starlette.types import ASGIApp

from serve_app.api.stalled_readers import close_when_stalled
from serve_app.errors import SettingsError
from serve_app.settings.deployment import DeploymentSettings

_KEEP_ALIVE_SECONDS = 90
_BACKLOG = 4096


def open_port(name: str, host: str, port: int, *, shared: bool = False) -> socket.socket:
    """Return a listening socket, or raise a SettingsError that blames the setting `name`."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, reuse_port=shared)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise SettingsError(f"{name}: cannot listen on {host}:{port}: {cause}") from None


class Listener:
    """An HTTP server that runs inside an ingress, in place of Serve's proxy."""

    def __init__(self, app: ASGIApp, settings: DeploymentSettings, most_connections: int) -> None:
        port = open_port("port", settings.host, settings.port, shared=True)
        close_when_stalled(port, settings.reader_timeout)
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_config=None,
            log_level="critical",
            access_log=False,
            backlog=_BACKLOG,
            limit_concurrency=most_connections,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._serving = asyncio.create_task(self._server.serve([port]))

    def check(self) -> None:
        """Raise if the HTTP server has stopped, so that the ingress fails its health check."""
        if self._serving.done():
            raise RuntimeError("the HTTP server has ended") from self._serving.exception()

    async def close(self) -> None:
        """Stop accepting connections, and wait for the replies that are under way."""
        self._server.should_exit = True
        await self._serving
