"""Finds a request's route and dialect. A route is a coroutine from a request to a response."""

from collections.abc import Sequence
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Receive, Scope, Send

from serve_app.api.call import Call
from serve_app.api.dialect import Dialect
from serve_app.api.errors import HttpError

TEMPLATE = "gptj.template"
"""In a scope, its route's path as declared, which holds nothing that a client chose."""
_RIVALS = "gptj.rivals"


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
        self._marked: dict[str, list[tuple[Route, Dialect]]] = {}
        for route, _, dialect in self._routes:
            if dialect.marker:
                self._marked.setdefault(route.path, []).append((route, dialect))

    def find(self, scope: Scope) -> Dialect:
        """Also notes in `scope` what `respond` is to call."""
        nearest, allowed = self._default, set[str]()
        for route, methods, dialect in self._routes:
            match, found = route.matches(scope)
            if match is not Match.NONE and scope["method"] in methods:
                scope.update(found)
                scope[TEMPLATE] = route.path
                scope[_RIVALS] = [] if dialect.marker else self._marked.get(route.path, [])
                return dialect
            if match is not Match.NONE and not allowed:
                nearest = dialect
            if match is not Match.NONE:
                allowed |= {*methods}
        scope["endpoint"] = partial(_no_such_route, allowed)
        return nearest


async def respond(scope: Scope, receive: Receive, send: Send) -> None:
    endpoint, call = scope["endpoint"], Call.of(scope)
    for route, dialect in scope.get(_RIVALS, ()):
        if (
            scope["method"] in route.methods
            and (await call.given()).get(dialect.marker) is not None
        ):
            endpoint, call.dialect = route.endpoint, dialect
    response = await endpoint(Request(scope))
    await response(scope, receive, send)


async def _no_such_route(allowed: set[str], http: Request) -> Response:
    path = http.scope["path"][:100]
    if allowed:
        message = f"{http.method} {path}: method not allowed; see /docs"
        raise HttpError(405, message, headers={"Allow": ", ".join(sorted(allowed))})
    raise HttpError(404, f"{http.method} {path}: not found; see /docs")
