"""The routes about the server itself: the playground, the health check, status and metrics."""

import asyncio
import time
from dataclasses import replace
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from typing_extensions import TypedDict

from serve_app import __version__
from serve_app.api.activity import Recent, ReplicaStatus, summarise
from serve_app.api.call import Call
from serve_app.api.playground import page
from serve_app.api.private_metrics import as_seen_by
from serve_app.api.replies import Json
from serve_app.model.config import BLOCK_SIZE

HEALTH_PATH = "/health"

page_router = APIRouter()
health_router = APIRouter()
metrics_router = APIRouter()

# The playground may run its own script and call its own server, and nothing else.
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


class Health(TypedDict):
    status: Literal["ok", "unavailable"]


@health_router.get(
    HEALTH_PATH, response_model=Health, responses={503: {"model": Health}}, tags=["health"]
)
async def health(http: Request) -> Response:
    """Return 200 if a request sent now would be served, and otherwise 503."""
    if await Call.of(http).service.engine_client.ready():
        return Json(Health(status="ok"))
    return Json(Health(status="unavailable"), 503)


class Replica(TypedDict):
    id: str
    path: str
    running: int
    waiting: int
    kv_tokens: int
    kv_tokens_used: int
    preemptions: int


class Status(TypedDict):
    version: str
    """The release of gptj-serve."""
    time: float
    ready: bool
    model: str | None
    description: str | None
    replicas: list[Replica]
    running: int
    waiting: int
    """The number of prompts that are queued, whether in an ingress or in an engine."""
    recent: Recent
    adapters: dict[str, dict[str, Any]]


@metrics_router.get("/status", response_model=Status, tags=["health"])
async def status(http: Request) -> Response:
    """Report the replicas, the load and the recent calls. This also works while the model loads."""
    service = Call.of(http).service
    fleet = await service.engine_client.status()
    model = await service.model() if fleet.info else None
    adapters = await model.adapter_statuses() if model else {}
    # Show the public name, because `served_names` must hide the model's source from clients.
    info = model and replace(model.info, name=model.names.public[0])
    running = sum(replica.stats.running for replica in fleet.replicas)
    waiting = sum(replica.stats.waiting for replica in fleet.replicas)
    return Json(
        Status(
            version=__version__,
            time=time.time(),
            ready=await service.engine_client.ready(),
            model=info.name if info else None,
            description=info.describe() if info else None,
            replicas=list(map(_replica, fleet.replicas)),
            running=running,
            waiting=max(fleet.prompts_in_flight - running, waiting),
            recent=summarise(fleet.windows),
            adapters={name: adapter._asdict() for name, adapter in adapters.items()},
        )
    )


def _replica(replica: ReplicaStatus) -> Replica:
    stats = replica.stats
    return Replica(
        id=replica.id,
        path=replica.path,
        running=stats.running,
        waiting=stats.waiting,
        kv_tokens=stats.kv_blocks * BLOCK_SIZE,
        kv_tokens_used=stats.kv_blocks_used * BLOCK_SIZE,
        preemptions=stats.preemptions,
    )


@metrics_router.get("/metrics", response_class=PlainTextResponse, tags=["health"])
async def metrics(http: Request) -> Response:
    """Return the metrics of every ingress and replica, in Prometheus's text format."""
    call = Call.of(http)
    page = await call.service.engine_client.metrics()
    if call.service.settings.guarded and not call.service.keys.is_operators(call.key):
        page = await asyncio.to_thread(as_seen_by, call.key.name, page)
    return Response(page, media_type="text/plain; version=0.0.4")


@page_router.get("/", include_in_schema=False)
async def playground(http: Request) -> Response:
    return HTMLResponse(page(), headers={"Content-Security-Policy": _PAGE_POLICY})
