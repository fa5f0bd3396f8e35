"""OpenAI's error object."""

from typing_extensions import TypedDict

from serve_app.api.errors import HttpError, documented_errors

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ErrorObject(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(TypedDict):
    error: ErrorObject


DOCUMENTED_ERRORS = documented_errors(OpenAIError)


def error_body(error: HttpError) -> OpenAIError:
    kind = _KINDS.get(
        error.status, "invalid_request_error" if error.status < 500 else "server_error"
    )
    return {
        "error": ErrorObject(message=error.message, type=kind, param=error.param, code=error.code)
    }
