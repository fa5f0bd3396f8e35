"""During an update, an old ingress passes the requests that it cannot serve to a new one.

Serve starts no more replicas of the old model, yet sends requests to the old ingresses until the
new ones are up. With `min_replicas=0`, there is usually no old replica to take them.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.api.access import FROM_HANDLE
from serve_app.api.call import Call
from serve_app.api.in_process import call_in_process
from serve_app.cluster.ray_compat import own_handle
from serve_app.errors import UnavailableError

_RETRY_SECONDS = 0.25
_PASSED_ON = (
    "type",
    "http_version",
    "scheme",
    "method",
    "path",
    "raw_path",
    "root_path",
    "query_string",
    "client",
    "server",
    FROM_HANDLE,
)


async def hand_over(scope: Scope, receive: Receive, send: Send) -> None:
    """Forward an HTTP request from an old ingress to a new one, and relay the reply."""
    call = Call.of(scope)
    request = {name: scope[name] for name in _PASSED_ON if name in scope}
    # This ingress adds the id and the CORS headers to the reply, so the new ingress must not.
    request["headers"] = _without(scope["headers"], b"origin", b"x-request-id")
    request["headers"].append((b"x-request-id", call.id.encode()))
    take_over = own_handle().options(method_name="take_over", stream=True)
    while call.status is None:  # Another old ingress sends no reply, so ask again.
        reply = take_over.remote(request, bytes(call.body))
        try:
            with suppress(RayError, RayServeException):
                async for message in reply:
                    if "headers" in message:
                        message["headers"] = _without(message["headers"], b"x-request-id")
                    await send(message)
        except BaseException:
            reply.cancel()
            raise
        if call.status is None:
            await asyncio.sleep(_RETRY_SECONDS)
    if not call.complete:
        raise UnavailableError("the ingress that took over this request was lost")


async def reply_of(app: ASGIApp, scope: Scope, body: bytes) -> AsyncGenerator[Message, None]:
    """Run a forwarded request through the new ingress's `app`, and yield its ASGI messages."""
    outbox: asyncio.Queue[Message | None] = asyncio.Queue()
    answering = asyncio.ensure_future(call_in_process(app, scope, body, outbox.put))
    answering.add_done_callback(lambda _: outbox.put_nowait(None))
    try:
        while message := await outbox.get():
            yield message
    finally:
        answering.cancel()


def _without(headers: list[tuple[bytes, bytes]], *names: bytes) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in headers if name not in names]
