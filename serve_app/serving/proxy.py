"""Middleware for Serve's Python proxy that disconnects clients which have stopped reading.

An ingress hands replies to the proxy with no flow control, so it cannot see a stalled client, whose
replies would pile up in the proxy for as long as it stayed connected.
"""

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

from serve_app.api.stalled_readers import TimedReader
from serve_app.cluster.logs import show_logs
from serve_app.settings.deployment import DeploymentSettings
from serve_app.settings.load import load_group


def middlewares() -> list[Middleware]:
    show_logs()
    return [Middleware(DropStalledReaders, load_group(DeploymentSettings, {}).reader_timeout)]


class DropStalledReaders:
    """Wraps each request through the proxy in a `TimedReader`."""

    def __init__(self, app: ASGIApp, timeout: float) -> None:
        self._app = app
        self._timeout = timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = dict(scope.get("headers", ())).get(b"x-request-id", b"")[:128]
        reader = TimedReader(receive, send, self._timeout, request_id.decode("latin-1"))
        await self._app(scope, reader.receive, reader.send)
