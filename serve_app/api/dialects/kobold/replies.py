"""Kobold's error objects and stream frames."""

from typing import Any

from typing_extensions import TypedDict

from serve_app.api.errors import HttpError, documented_errors
from serve_app.api.replies import sse

_TYPES = {401: "unauthorized", 429: "service_unavailable", 503: "service_unavailable"}


class KoboldError(TypedDict):
    detail: dict[str, Any]


DOCUMENTED_ERRORS = documented_errors(KoboldError)


def error_body(error: HttpError) -> KoboldError:
    """Return an error in both KoboldAI United's format and SillyTavern's.

    KoboldAI United lists the problems under each field's name, and SillyTavern shows `msg`.
    """
    detail: dict[str, Any] = {}
    if error.param:
        detail[error.param] = [error.message.removeprefix(f"{error.param}: ")]
    kind = _TYPES.get(error.status, "bad_input" if error.status < 500 else "server_error")
    return KoboldError(detail=detail | {"msg": error.message, "type": kind})


def frame(value: object) -> bytes:
    return b"event: message\n" + sse(value)
