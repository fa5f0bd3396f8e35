"""Maps exceptions to an HTTP status and a message, which each dialect formats in its own way."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from serve_app.errors import (
    GenerationError,
    OverloadedError,
    RequestError,
    StrictnessError,
    TooLongError,
    UnavailableError,
)

LENIENT_HINT = ". A server started with lenient=true accepts this request"


@dataclass
class HttpError(Exception):
    """An error reply. As in OpenAI's errors, `param` names the field that is at fault."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Messages quote the request, which may hold lone surrogates that UTF-8 cannot encode.
        self.message = self.message.encode(errors="backslashreplace").decode()


def as_http_error(error: Exception, names: Mapping[str, str]) -> HttpError | None:
    """Return the reply for an expected error, or None for any other exception, which is a bug.

    `names` maps our name for a field to the client's name for it.
    """
    match error:
        case HttpError():
            return error
        case RequestError():
            name = names.get(error.field, error.field)
            hint = LENIENT_HINT if isinstance(error, StrictnessError) else ""
            code = "context_length_exceeded" if isinstance(error, TooLongError) else None
            return HttpError(400, f"{name}: {error.problem}{hint}", code, name)
        case OverloadedError():
            return HttpError(429, str(error), "overloaded", headers={"Retry-After": "1"})
        case UnavailableError():
            return HttpError(503, str(error), "unavailable", headers={"Retry-After": "5"})
        case GenerationError():
            return HttpError(500, str(error), "generation_failed")
    return None


def documented_errors(model: type) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI description of a route's errors, whose body is a `model`."""
    return {
        "4XX": {"model": model, "description": "A 400 names the field. A 429 has Retry-After."},
        "5XX": {"model": model, "description": "503: no replica is ready. 504: timed out."},
    }
