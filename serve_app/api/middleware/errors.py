"""Turns a failure into a reply, or a stream's last event, in the caller's dialect."""

import asyncio
import logging
from contextlib import suppress

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from serve_app.api.call import HUNG_UP, Call
from serve_app.api.errors import HttpError, as_http_error
from serve_app.api.replies import Json
from serve_app.errors import ModelReplacedError

logger = logging.getLogger("serve_app.api")

_SECONDS_TO_REPORT = 5


async def retry_elsewhere(
    successor: ASGIApp, app: ASGIApp, scope: Scope, receive: Receive, send: Send
) -> None:
    """Has `successor` answer a call whose model is gone, unless part of a reply has been sent."""
    try:
        await app(scope, receive, send)
    except ModelReplacedError:
        if Call.of(scope).status is not None:
            raise
        await successor(scope, receive, send)


async def report_errors(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    call = Call.of(scope)
    try:
        async with call.cleanup:
            await app(scope, receive, send)
        return
    except ClientDisconnect:
        raise
    except Exception as error:
        if (failure := as_http_error(error, call.field_names)) is None:
            logger.error("id=%s failed", call.id, exc_info=error)
            message = f"internal error; the server's log has it under id {call.id}"
            failure = HttpError(500, message)
    if call.complete or call.status == HUNG_UP:
        return
    body = call.dialect.error_body(failure)
    streaming, call.refused_field = call.status is not None, failure.param
    call.status = call.dialect.statuses.get(failure.status, failure.status)
    with suppress(TimeoutError):  # The client may have stopped reading.
        async with asyncio.timeout(_SECONDS_TO_REPORT):
            if streaming:
                await send({"type": "http.response.body", "body": call.dialect.frame(body)})
            else:
                await Json(body, call.status, failure.headers)(scope, receive, send)
