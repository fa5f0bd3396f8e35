"""The HTTP application: every dialect's routes, each inside the middleware.

The routes are declared with FastAPI, which describes them for /docs, and are served by Starlette's
router. They read their own bodies, so FastAPI's request handling would do nothing for them, and it
costs a tenth of a short request's time.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from urllib.parse import quote

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.api import generate_route, python_route, site
from serve_app.api.access import check_access
from serve_app.api.activity import CallRecord
from serve_app.api.call import HUNG_UP, SCOPE_KEY, Call
from serve_app.api.call_log import call_record, log_call
from serve_app.api.dialect import Dialect
from serve_app.api.dialects import kobold, openai, tgi
from serve_app.api.engine_client import EngineClient
from serve_app.api.errors import HttpError
from serve_app.api.middleware import (
    end_on_hang_up,
    end_on_stall,
    keep_deadline,
    read_body,
    report_errors,
    retry_elsewhere,
)
from serve_app.api.service import Service
from serve_app.settings.api import ApiSettings

DIALECTS = (
    openai.DIALECT,  # Unknown paths get their 404 in the first dialect.
    replace(openai.DIALECT, routers=[python_route.router]),
    generate_route.DIALECT,
    replace(openai.DIALECT, routers=[site.page_router], needs_key=False),
    kobold.DIALECT,
    tgi.DIALECT,
    replace(openai.DIALECT, routers=[site.health_router], needs_key=False, logged=False),
    replace(openai.DIALECT, routers=[site.metrics_router], logged=False),
)

_LAYERS = (report_errors, check_access, keep_deadline, read_body, end_on_stall, end_on_hang_up)
"""The middleware, from the outermost to the innermost."""

Count = Callable[[CallRecord], None]
Endpoint = Callable[[Request], Awaitable[Response]]


def create_app(
    engine_client: EngineClient,
    settings: ApiSettings,
    reader_timeout: float | None = None,
    *,
    proxied: bool = False,
    count: Count = lambda *_: None,
    successor: ASGIApp | None = None,
) -> ASGIApp:
    """Build the ASGI application.

    A client that reads nothing for `reader_timeout` seconds is disconnected. `proxied` says that
    Serve's proxy is in front, which puts an id on each request and its reply. `count` is given a
    record of each finished call. `successor` answers the calls that an update has left with no
    replica of this application's model.
    """
    openapi_app = FastAPI(
        title="gptj-serve",
        summary="Generate, score, embed and classify text with GPT-J.",
        version="1",
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
    )
    routes = _router([*DIALECTS, replace(openai.DIALECT, routers=[openapi_app.router])], successor)
    for router in (router for dialect in DIALECTS for router in dialect.routers):
        openapi_app.include_router(router)
    service = Service(engine_client, settings, reader_timeout)
    app = Application(routes, service, proxied, count)
    if not settings.cors_origins:
        return app
    # CORS is outermost, so that preflights need no API key and web pages can read errors.
    return CORSMiddleware(
        app,
        allow_origins=settings.cors_origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["Retry-After", "X-Request-ID"],
    )


def _router(dialects: Sequence[Dialect], successor: ASGIApp | None) -> Router:
    """Return a router for the dialects' routes, whose 404s and 405s go through the middleware too.

    A wrong path therefore needs a key like any other, and gets its error in a dialect's shape.
    """
    routes = []
    by_path: dict[str, tuple[Dialect, set[str]]] = {}
    for dialect in dialects:
        for route in (route for router in dialect.routers for route in router.routes):
            assert isinstance(route, Route) and route.methods
            handler = _Handler(route.endpoint, dialect, route.path, successor)
            served = Route(route.path, handler, methods=route.methods)  # This adds HEAD to GET.
            routes.append(served)
            by_path.setdefault(route.path, (dialect, set()))[1].update(served.methods or ())
    for path, (dialect, allowed) in by_path.items():
        routes.append(Route(path, _Handler(partial(_wrong_method, allowed), dialect)))
    return Router(routes, redirect_slashes=False, default=_Handler(_not_found, dialects[0]))


class _Handler:
    """The ASGI application of one route: its endpoint, wrapped in the middleware."""

    def __init__(
        self,
        endpoint: Endpoint,
        dialect: Dialect,
        path: str = "other",
        successor: ASGIApp | None = None,
    ) -> None:
        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            response = await endpoint(Request(scope))
            await response(scope, receive, send)

        self._dialect = dialect
        self._path = path
        self._app: ASGIApp = partial(retry_elsewhere, successor, respond) if successor else respond
        for layer in reversed(_LAYERS):
            self._app = partial(layer, self._app)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = Call.of(scope)
        call.dialect = self._dialect
        call.route = self._path
        await self._app(scope, receive, send)


async def _not_found(http: Request) -> Response:
    raise HttpError(404, f"{http.method} {http.scope['path'][:100]}: not found; see /docs")


async def _wrong_method(allowed: set[str], http: Request) -> Response:
    message = f"{http.method} {http.scope['path'][:100]}: method not allowed; see /docs"
    raise HttpError(405, message, headers={"Allow": ", ".join(sorted(allowed))})


class Application:
    """Makes each request's `Call` and id, passes the request to the router, and logs it."""

    def __init__(self, router: Router, service: Service, proxied: bool, count: Count) -> None:
        self.router = router
        self.service = service
        self.proxied = proxied
        self.count = count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        sent_id = Headers(scope=scope).get("x-request-id")
        call_id = quote((sent_id or "")[:128], safe="") or secrets.token_hex(16)
        call = scope[SCOPE_KEY] = Call(self.service, call_id, DIALECTS[0])

        async def recording_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                call.status = call.status or message["status"]
                if sent_id is None or not self.proxied:
                    header = (b"x-request-id", (sent_id or call_id).encode("latin-1"))
                    message["headers"] = [*message["headers"], header]
            elif not message.get("more_body"):
                call.complete = True
            await send(message)

        try:
            await self.router(scope, receive, recording_send)
        except ClientDisconnect:
            call.status = HUNG_UP
        except asyncio.CancelledError:
            call.status = call.status if call.complete else HUNG_UP
            raise
        finally:
            log_call(call, scope)
            if call.dialect.logged:
                self.count(call_record(call))
