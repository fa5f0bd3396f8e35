"""Makes each request's `Call`, with its id and dialect, and writes its one log line."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from functools import partial
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.api.call import HUNG_UP, SCOPE_KEY, Call
from serve_app.api.middleware.access import check_access
from serve_app.api.middleware.errors import report_errors, retry_elsewhere
from serve_app.api.middleware.guards import (
    end_on_hang_up,
    end_on_stall,
    keep_deadline,
    read_body,
)
from serve_app.api.routes import TEMPLATE, Routes, respond
from serve_app.api.service import Service

logger = logging.getLogger("serve_app.api")

_LAYERS = (report_errors, check_access, keep_deadline, read_body, end_on_hang_up, end_on_stall)
"""Within this one, from the outermost to the innermost."""

Count = Callable[[str, int], None]
"""Takes a finished request's route and status."""


class TrackCalls:
    def __init__(
        self,
        routes: Routes,
        service: Service,
        proxied: bool,
        count: Count,
        successor: ASGIApp | None,
    ) -> None:
        self.routes, self.service, self.proxied = routes, service, proxied
        self.count = count
        self.app: ASGIApp = partial(retry_elsewhere, successor, respond) if successor else respond
        for layer in reversed(_LAYERS):
            self.app = partial(layer, self.app)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        given = Headers(scope=scope).get("x-request-id")
        name = quote((given or "")[:128], safe="") or secrets.token_hex(16)
        call = scope[SCOPE_KEY] = Call(self.service, name, self.routes.find(scope))
        path = scope["path"].removeprefix(scope.get("root_path", ""))

        async def noting_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                call.status = call.status or message["status"]
                if given is None or not self.proxied:
                    named = (b"x-request-id", (given or name).encode("latin-1"))
                    message["headers"] = [*message["headers"], named]
            elif not message.get("more_body"):
                call.complete = True
            await send(message)

        try:
            await self.app(scope, receive, noting_send)
        except ClientDisconnect:
            call.status = HUNG_UP
        except asyncio.CancelledError:
            call.status = call.status if call.complete else HUNG_UP
            raise
        finally:
            route = f"{scope['method']} {quote('/' + path.strip('/')[:100], errors='replace')}"
            level = logging.INFO if call.dialect.logged else logging.DEBUG
            logger.log(level, "%s %s id=%s %s", route, call.status, name, call.summary())
            if call.dialect.logged:
                self.count(scope.get(TEMPLATE, "other"), call.status or HUNG_UP)
