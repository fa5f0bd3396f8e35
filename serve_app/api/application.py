"""The HTTP application: it finds each request's route, and calls it inside the middleware.

FastAPI only describes the routes, for /docs. Serving them through it would cost too much.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from urllib.parse import quote

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.api import site
from serve_app.api.access import check_access
from serve_app.api.activity import CallRecord
from serve_app.api.call import HUNG_UP, ROUTE_KEY, SCOPE_KEY, Call
from serve_app.api.dialect import Dialect
from serve_app.api.dialects import generate, kobold, openai, tgi
from serve_app.api.errors import HttpError
from serve_app.api.middleware import (
    end_on_hang_up,
    end_on_stall,
    keep_deadline,
    read_body,
    report_errors,
    retry_elsewhere,
)
from serve_app.api.service import EngineClient, Service
from serve_app.settings.api import ApiSettings

DIALECTS = (
    openai.DIALECT,  # The first also answers for unknown routes.
    generate.DIALECT,
    replace(openai.DIALECT, routers=[site.page_router], needs_key=False),
    kobold.DIALECT,
    tgi.DIALECT,
    replace(openai.DIALECT, routers=[site.health_router], needs_key=False, logged=False),
    replace(openai.DIALECT, routers=[site.metrics_router], logged=False),
)
logger = logging.getLogger("serve_app.api")

_LAYERS = (report_errors, check_access, keep_deadline, read_body, end_on_stall, end_on_hang_up)
"""The middleware, from the outermost to the innermost."""

Count = Callable[[CallRecord], None]
_RIVALS = "gptj.rivals"
"""In a scope, the other dialects' routes at the same path, which the body may choose instead."""


def create_app(
    engine_client: EngineClient,
    settings: ApiSettings,
    reader_timeout: float | None = None,
    *,
    proxied: bool = False,
    count: Count = lambda *_: None,
    successor: ASGIApp | None = None,
) -> ASGIApp:
    """If `proxied`, Serve puts an id on each request, and on its reply too.

    `successor` answers the calls that an update leaves with no replica of this upstream's model.
    """
    manual = FastAPI(
        title="gptj-serve",
        summary="Generate, score, embed and classify text with GPT-J.",
        version="1",
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
    )
    routes = Routes([*DIALECTS, replace(openai.DIALECT, routers=[manual.router])])
    for router in (router for dialect in DIALECTS for router in dialect.routers):
        manual.include_router(router)
    service = Service(engine_client, settings, reader_timeout)
    app = Application(routes, service, proxied, count, successor)
    if not settings.cors_origins:
        return app
    # Outermost, so that preflights need no key and pages can read errors.
    return CORSMiddleware(
        app,
        allow_origins=settings.cors_origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["Retry-After", "X-Request-ID"],
    )


class Routes:
    """Every dialect's routes. A route is a coroutine from a request to a response."""

    def __init__(self, dialects: Sequence[Dialect]) -> None:
        self._default = dialects[0]
        self._routes = [
            (Route(route.path, route.endpoint, methods=route.methods), route.methods or (), dialect)
            for dialect in dialects
            for router in dialect.routers
            for route in router.routes
            if isinstance(route, Route)
        ]
        self._marked: dict[str, list[tuple[Route, Dialect]]] = {}
        for route, _, dialect in self._routes:
            if dialect.marker:
                self._marked.setdefault(route.path, []).append((route, dialect))

    def find(self, scope: Scope) -> Dialect:
        """Also notes in `scope` what `respond` is to call."""
        nearest = self._default
        allowed = set[str]()
        for route, methods, dialect in self._routes:
            match, found = route.matches(scope)
            if match is not Match.NONE and scope["method"] in methods:
                scope.update(found)
                scope[ROUTE_KEY] = route.path
                scope[_RIVALS] = [] if dialect.marker else self._marked.get(route.path, [])
                return dialect
            if match is not Match.NONE and not allowed:
                nearest = dialect
            if match is not Match.NONE:
                allowed |= {*methods}
        scope["endpoint"] = partial(_no_such_route, allowed)
        return nearest


async def respond(scope: Scope, receive: Receive, send: Send) -> None:
    endpoint = scope["endpoint"]
    call = Call.of(scope)
    for route, dialect in scope.get(_RIVALS, ()):
        if (
            scope["method"] in route.methods
            and (await call.given()).get(dialect.marker) is not None
        ):
            endpoint = route.endpoint
            call.dialect = dialect
    response = await endpoint(Request(scope))
    await response(scope, receive, send)


async def _no_such_route(allowed: set[str], http: Request) -> Response:
    path = http.scope["path"][:100]
    if allowed:
        message = f"{http.method} {path}: method not allowed; see /docs"
        raise HttpError(405, message, headers={"Allow": ", ".join(sorted(allowed))})
    raise HttpError(404, f"{http.method} {path}: not found; see /docs")


class Application:
    """Makes each request's `Call`, with its id and dialect, and writes its one log line."""

    def __init__(
        self,
        routes: Routes,
        service: Service,
        proxied: bool,
        count: Count,
        successor: ASGIApp | None,
    ) -> None:
        self.routes = routes
        self.service = service
        self.proxied = proxied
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
                self.count(call.record(scope.get(ROUTE_KEY, "other")))
