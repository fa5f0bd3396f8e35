"""Finds a request's route and dialect. A route is a coroutine from a request to a response."""

from collections.abc import Sequence
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Receive, Scope, Send

from serve_app.api.dialect import Dialect
from serve_app.api.errors import HttpError


class Routes:
    def __init__(self, dialects: Sequence[Dialect]) -> None:
        self._default = dialects[0]
        self._routes = [
            (Route(route.path, route.endpoint, methods=route.methods), route.methods or (), dialect)
            for dialect in dialects
            for router in dialect.routers
            for route in router.routes
            if isinstance(route, Route)
        ]

    def find(self, scope: Scope) -> Dialect:
        """Also notes in `scope` what `respond` is to call."""
        nearest, allowed = self._default, set[str]()
        for route, methods, dialect in self._routes:
            match, found = route.matches(scope)
            if match is not Match.NONE and scope["method"] in methods:
                scope.update(found)
                return dialect
            if match is not Match.NONE:
                nearest, allowed = dialect, allowed | {*methods}
        scope["endpoint"] = partial(_no_such_route, allowed)
        return nearest


async def respond(scope: Scope, receive: Receive, send: Send) -> None:
    response = await scope["endpoint"](Request(scope))
    await response(scope, receive, send)


async def _no_such_route(allowed: set[str], http: Request) -> Response:
    path = http.scope["path"][:100]
    hint = "GPT-J is not a chat model: use /v1/completions" if "/chat/" in path else "see /docs"
    if allowed:
        message = f"{http.method} {path}: method not allowed; {hint}"
        raise HttpError(405, message, headers={"Allow": ", ".join(sorted(allowed))})
    raise HttpError(404, f"{http.method} {path}: not found; {hint}")
