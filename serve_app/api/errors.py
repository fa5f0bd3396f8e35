"""Every failure as a status code and a message, which the caller's dialect then shapes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from serve_app.errors import (
    GenerationError,
    OverloadedError,
    RequestError,
    StrictnessError,
    UnavailableError,
)

LENIENT_HINT = ". A server started with lenient=true takes such a request"


@dataclass
class HttpError(Exception):
    status: int
    message: str
    code: str | None = None
    param: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Messages quote the request, which may hold text that UTF-8 cannot.
        self.message = self.message.encode(errors="backslashreplace").decode()


def as_http_error(error: Exception, names: Mapping[str, str]) -> HttpError | None:
    """None for a bug. `names` has the dialect's own name for some of the engine's fields."""
    match error:
        case HttpError():
            return error
        case RequestError():
            name = names.get(error.field, error.field)
            hint = LENIENT_HINT if isinstance(error, StrictnessError) else ""
            return HttpError(400, f"{name}: {error.problem}{hint}", param=name)
        case OverloadedError():
            return HttpError(429, str(error), "overloaded", headers={"Retry-After": "1"})
        case UnavailableError():
            return HttpError(503, str(error), "unavailable", headers={"Retry-After": "5"})
        case GenerationError():
            return HttpError(500, str(error), "generation_failed")
    return None


def documented_errors(model: type) -> dict[int | str, dict[str, Any]]:
    return {
        "4XX": {"model": model, "description": "400 names the field; 429 has Retry-After."},
        "5XX": {"model": model, "description": "503: no replica. 504: past the deadline."},
    }
