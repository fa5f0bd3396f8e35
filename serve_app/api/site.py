"""The routes about the server itself: the playground, the health check and the metrics."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from typing_extensions import TypedDict

from serve_app.api.call import Call
from serve_app.api.playground import page
from serve_app.api.replies import Json

HEALTH_PATH = "/health"

page_router = APIRouter()
health_router = APIRouter()
metrics_router = APIRouter()

# The page may run its own script and call its own server, and nothing else.
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


class Health(TypedDict):
    status: Literal["ok", "unavailable"]


@health_router.head(HEALTH_PATH, include_in_schema=False)
@health_router.get(
    HEALTH_PATH, response_model=Health, responses={503: {"model": Health}}, tags=["health"]
)
async def health(http: Request) -> Response:
    """Whether a request sent now would be served."""
    if await Call.of(http).service.engine_client.ready():
        return Json(Health(status="ok"))
    return Json(Health(status="unavailable"), 503)


@metrics_router.get("/metrics", response_class=PlainTextResponse, tags=["health"])
async def metrics(http: Request) -> Response:
    """Every ingress's and replica's metrics, for Prometheus."""
    page = await Call.of(http).service.engine_client.metrics()
    return Response(page, media_type="text/plain; version=0.0.4")


@page_router.get("/", include_in_schema=False)
async def playground(http: Request) -> Response:
    return HTMLResponse(page(), headers={"Content-Security-Policy": _PAGE_POLICY})
