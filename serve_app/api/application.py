"""The HTTP application, over any upstream."""

from dataclasses import replace

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from serve_app.api import site
from serve_app.api.dialects import generate, openai
from serve_app.api.errors import HttpError
from serve_app.api.middleware.tracking import TrackCalls
from serve_app.api.service import Service, Upstream
from serve_app.settings.api import ApiSettings

DIALECTS = (
    openai.DIALECT,  # The first also answers for unknown routes.
    generate.DIALECT,
    replace(openai.DIALECT, routers=[site.page_router], needs_key=False),
    replace(openai.DIALECT, routers=[site.health_router], needs_key=False, logged=False),
)


def create_app(
    upstream: Upstream,
    settings: ApiSettings,
    reader_timeout: float | None = None,
    *,
    proxied: bool = False,
) -> FastAPI:
    """If `proxied`, Serve puts an id on each request, and on its reply too."""
    app = FastAPI(
        title="gptj-serve",
        summary="Text generation and scoring with GPT-J.",
        version="1",
        redoc_url=None,
        redirect_slashes=False,
        swagger_ui_oauth2_redirect_url=None,
    )
    for router in (router for dialect in DIALECTS for router in dialect.routers):
        app.include_router(router)
    app.add_exception_handler(HTTPException, _no_such_route)
    app.add_middleware(TrackCalls, Service(upstream, settings, reader_timeout), DIALECTS, proxied)
    if settings.cors_origins:
        # Outermost, so that preflights need no key and pages can read errors.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-ID"],
        )
    return app


async def _no_such_route(http: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = http.scope["path"][:100]
    hint = "GPT-J is not a chat model: use /v1/completions" if "/chat/" in path else "see /docs"
    message = f"{http.method} {path}: {error.detail.lower()}; {hint}"
    raise HttpError(error.status_code, message, headers=error.headers or {})
