"""The HTTP application, over any upstream. FastAPI describes the routes, and we call them."""

from dataclasses import replace

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from serve_app.api import site
from serve_app.api.dialects import generate, kobold, openai, tgi
from serve_app.api.middleware.tracking import Count, TrackCalls
from serve_app.api.routes import Routes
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
        summary="Text generation and scoring with GPT-J.",
        version="1",
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
    )
    routes = Routes([*DIALECTS, replace(openai.DIALECT, routers=[manual.router])])
    for router in (router for dialect in DIALECTS for router in dialect.routers):
        manual.include_router(router)
    service = Service(engine_client, settings, reader_timeout)
    app = TrackCalls(routes, service, proxied, count, successor)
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
