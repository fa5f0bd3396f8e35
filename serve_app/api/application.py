"""The HTTP application, over any backend."""

from importlib.resources import files
from typing import Literal

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from serve_app.api import completions, generate, models, score, tokens
from serve_app.api.backend import Backend
from serve_app.api.call import Call
from serve_app.api.errors import HttpError
from serve_app.api.replies import Json
from serve_app.api.service import Service
from serve_app.api.supervisor import Supervisor
from serve_app.settings.api import ApiSettings

router = APIRouter()

# The page may run its own script and call its own server, and nothing else.
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


class Health(TypedDict):
    status: Literal["ok", "unavailable"]


def create_app(backend: Backend, settings: ApiSettings) -> FastAPI:
    app = FastAPI(
        title="gptj-serve",
        summary="Text generation and scoring with GPT-J.",
        version="1",
        redoc_url=None,
        redirect_slashes=False,
        swagger_ui_oauth2_redirect_url=None,
    )
    for routes in (completions.router, generate.router, score.router, models.router, tokens.router):
        app.include_router(routes)
    app.include_router(router)
    app.add_exception_handler(HTTPException, _no_such_route)
    app.add_middleware(Supervisor, service=Service(backend, settings))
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


@router.head("/health", include_in_schema=False)
@router.get("/health", response_model=Health, responses={503: {"model": Health}}, tags=["health"])
async def health(http: Request) -> Response:
    """Whether a request sent now would be served."""
    if await Call.of(http).service.backend.ready():
        return Json(Health(status="ok"))
    return Json(Health(status="unavailable"), 503)


@router.get("/", include_in_schema=False)
def playground() -> Response:
    page = files("serve_app.api").joinpath("playground.html").read_bytes()
    return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})


async def _no_such_route(http: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = http.scope["path"][:100]
    hint = "GPT-J is not a chat model: use /v1/completions" if "/chat/" in path else "see /docs"
    message = f"{http.method} {path}: {error.detail.lower()}; {hint}"
    raise HttpError(error.status_code, message, headers=error.headers or {})
