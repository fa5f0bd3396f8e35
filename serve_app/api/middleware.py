"""The middleware around every route, which reads bodies, reports errors and ends calls early.

Each function is one layer. It takes the application that it wraps, and then ASGI's three arguments.
"""

import asyncio
import logging
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from serve_app.api.call import HUNG_UP, Call
from serve_app.api.errors import HttpError, as_http_error
from serve_app.api.replies import Json
from serve_app.api.stalled_readers import TimedReader
from serve_app.errors import ModelReplacedError

logger = logging.getLogger("serve_app.api")

_SECONDS_TO_REPORT = 5


async def retry_elsewhere(
    successor: ASGIApp, app: ASGIApp, scope: Scope, receive: Receive, send: Send
) -> None:
    """Run `app`, and pass the call to `successor` if `app` raises ModelReplacedError.

    That error means that an update has replaced the model. It is raised again if the reply has
    already begun.
    """
    try:
        await app(scope, receive, send)
    except ModelReplacedError:
        if Call.of(scope).status is not None:
            raise
        await successor(scope, receive, send)


async def report_errors(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Send an exception as the dialect's error reply, or as the last event of an open stream."""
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
            message = f"internal error; the details are in the server's log, under id {call.id}"
            failure = HttpError(500, message)
    if call.complete or call.status == HUNG_UP:
        return
    body = call.dialect.error_body(failure)
    streaming = call.status is not None
    call.refused_field = failure.param
    call.status = call.dialect.statuses.get(failure.status, failure.status)
    with suppress(TimeoutError):  # The client may have stopped reading.
        async with asyncio.timeout(_SECONDS_TO_REPORT):
            if streaming:
                await send({"type": "http.response.body", "body": call.dialect.frame(body)})
            else:
                await Json(body, call.status, failure.headers)(scope, receive, send)


async def keep_deadline(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Cancel the call with a 504 once it has taken `request_deadline` seconds."""
    seconds = Call.of(scope).service.settings.request_deadline
    try:
        async with asyncio.timeout(seconds) as deadline:
            await app(scope, receive, send)
    except TimeoutError:
        if not deadline.expired():
            raise
        message = f"the request exceeded this server's deadline of {seconds:g} seconds"
        raise HttpError(504, message, "deadline_exceeded") from None


async def read_body(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Read the whole body into the call, and raise a 413 as soon as it exceeds the limit."""
    call = Call.of(scope)
    request = Request(scope, receive)
    limit = call.service.settings.max_body_bytes
    declared = request.headers.get("content-length", "")
    too_large = HttpError(413, f"body: is over the limit of {limit} bytes", param="body")
    if declared.isdecimal() and float(declared) > limit:
        raise too_large
    async for piece in request.stream():
        if len(call.body) + len(piece) > limit:
            raise too_large
        call.body += piece
    await app(scope, receive, send)


async def end_on_hang_up(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Cancel the call, and raise ClientDisconnect, if the client leaves before the reply ends."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        if not Call.of(scope).complete:
            interruption.reschedule(0)

    watcher = asyncio.create_task(watch())
    try:
        async with asyncio.timeout(None) as interruption:
            await app(scope, receive, send)
    except TimeoutError:
        if interruption.expired():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()


async def end_on_stall(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Treat a client that reads nothing for `reader_timeout` seconds as disconnected."""
    call = Call.of(scope)
    reader = TimedReader(receive, send, call.service.reader_timeout, call.id)
    await app(scope, reader.receive, reader.send)
    if reader.stalled:
        raise ClientDisconnect
