"""Middleware for Serve's Python proxy, behind which an ingress cannot tell that a client stalls.

The ingress hands replies to the proxy with no flow control, so without this they would pile up
there for as long as such clients stayed connected.
"""

import asyncio
import logging
from contextlib import suppress
from typing import Any

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.cluster.logs import show_logs
from serve_app.settings.deployment import DeploymentSettings
from serve_app.settings.load import load_group

logger = logging.getLogger(__name__)


def middlewares() -> list[Middleware]:
    show_logs()
    return [Middleware(DropStalledReaders, load_group(DeploymentSettings, {}).reader_timeout)]


class DropStalledReaders:
    """Makes a client that takes nothing for `timeout` seconds look like one that hung up."""

    def __init__(self, app: ASGIApp, timeout: float) -> None:
        self._app, self._timeout = app, timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stalled: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

        async def timed_send(message: Message) -> None:
            if stalled.done():
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(self._timeout):
                    await send(message)
                return
            request_id = dict(scope["headers"]).get(b"x-request-id", b"")[:128]
            logger.warning("id=%r stopped reading, and is cut off", request_id.decode("latin-1"))
            stalled.set_result(None)

        async def receive_or_hang_up() -> Message:
            arrival = asyncio.ensure_future(receive())
            try:
                await asyncio.wait([arrival, stalled], return_when=asyncio.FIRST_COMPLETED)
                return arrival.result() if arrival.done() else {"type": "http.disconnect"}
            finally:
                arrival.cancel()

        await self._app(scope, receive_or_hang_up, timed_send)
