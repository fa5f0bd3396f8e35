"""The reasons to end a call early: no time, too large a body, or no one listening."""

import asyncio
import logging

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.api.call import Call
from serve_app.api.errors import HttpError

logger = logging.getLogger("serve_app.api")


async def keep_deadline(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    seconds = Call.of(scope).service.settings.request_deadline
    try:
        async with asyncio.timeout(seconds) as deadline:
            await app(scope, receive, send)
    except TimeoutError:
        if not deadline.expired():
            raise
        message = f"the request passed this server's deadline of {seconds:g} seconds"
        raise HttpError(504, message, "deadline_exceeded") from None


async def read_body(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    call, request = Call.of(scope), Request(scope, receive)
    limit, declared = (
        call.service.settings.max_body_bytes,
        request.headers.get("content-length", ""),
    )
    too_large = HttpError(413, f"body: is over the limit of {limit} bytes", param="body")
    if declared.isdecimal() and float(declared) > limit:
        raise too_large
    async for piece in request.stream():
        if len(call.body) + len(piece) > limit:
            raise too_large
        call.body += piece
    await app(scope, receive, send)


async def end_on_hang_up(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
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
    call = Call.of(scope)

    async def timed_send(message: Message) -> None:
        try:
            async with asyncio.timeout(call.service.reader_timeout):
                await send(message)
        except TimeoutError:
            logger.warning("id=%r stopped reading, and is cut off", call.id)
            raise ClientDisconnect from None

    await app(scope, receive, timed_send)
