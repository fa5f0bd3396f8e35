"""Answers the requests that come through a Serve handle. `client/over_handle.py` sends them.

They go through the same HTTP application as any other request, so they get its limits, log line,
metrics and handover in an update. They need no API key, since whoever holds a handle can already
run code on the cluster.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Any

from cachetools import TTLCache
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message

from serve_app.api.access import FROM_HANDLE
from serve_app.api.in_process import call_in_process
from serve_app.protocol.calls.handle_wire import HandleReply, HandleRequest

_MOST_EARLY_ABORTS = 65536
_SECONDS_TO_KEEP_AN_ABORT = 60
_SECONDS_TO_HOLD_A_STATUS = 0.1
"""How long a reply's status waits for its first bytes, so that both go in one message."""


class HandleCalls:
    """Answers the batches of requests that come by Ray calls, from clients with no socket."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._running: dict[str, asyncio.Task[None]] = {}
        self._aborted: TTLCache[str, None] = TTLCache(_MOST_EARLY_ABORTS, _SECONDS_TO_KEEP_AN_ABORT)
        """The ids of aborted requests that are not here, as an abort can overtake its request."""

    async def answer(self, batch: list[tuple[Any, ...]]) -> AsyncGenerator[list[Any], None]:
        """Yield lists of the replies' parts as they are written, until every reply has ended."""
        outbox: asyncio.Queue[HandleReply | None] = asyncio.Queue()
        requests = [
            one for one in map(HandleRequest._make, batch) if one.request_id not in self._aborted
        ]
        for request in requests:
            task = asyncio.create_task(answer_request(self._app, request, outbox.put_nowait))
            task.add_done_callback(lambda _: outbox.put_nowait(None))
            self._running[request.request_id] = task
        unfinished = len(requests)
        try:
            while unfinished:
                parts = [await outbox.get()]
                await asyncio.sleep(0)  # A reply's end often follows in the loop's next pass.
                parts += [outbox.get_nowait() for _ in range(outbox.qsize())]
                unfinished -= parts.count(None)
                if written := [tuple(part) for part in parts if part]:
                    yield written
        finally:
            for request in requests:
                self._running.pop(request.request_id).cancel()

    def abort(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            if task := self._running.get(request_id):
                task.cancel()
            else:
                self._aborted[request_id] = None


async def answer_request(
    app: ASGIApp, request: HandleRequest, send_part: Callable[[HandleReply], None]
) -> None:
    """Run a request through the HTTP application, and pass its reply's parts to `send_part`."""
    head: HandleReply
    held: asyncio.TimerHandle

    async def send(message: Message) -> None:
        nonlocal head, held
        if message["type"] == "http.response.start":
            retry_after = Headers(raw=message["headers"]).get("retry-after")
            head = HandleReply(request.request_id, message["status"], retry_after)
            held = asyncio.get_running_loop().call_later(_SECONDS_TO_HOLD_A_STATUS, send_part, head)
        else:
            held.cancel()
            is_last = not message.get("more_body")
            send_part(head._replace(is_last=is_last, body=message.get("body", b"")))

    scope = {
        "type": "http",
        "method": request.method,
        "path": request.path,
        "headers": [(b"x-request-id", request.request_id.encode())],
        FROM_HANDLE: True,
    }
    await call_in_process(app, scope, request.body, send)
