"""JSON replies and server-sent event streams, with as little work per chunk as possible."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from serve_app.protocol.internals import NUMBERS_PER_LENS_TOKEN
from serve_app.protocol.messages import Output

DONE = b"data: [DONE]\n\n"
_NUMBERS_AS_COSTLY_AS_A_TOKEN = 256
"""Encoding this many numbers of an array takes about as long as describing one token."""

DOCUMENTED_STREAM: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "With `stream`, events of the same shape, followed by `data: [DONE]`.",
        "content": {"text/event-stream": {"schema": {"type": "string"}}},
    }
}


def encode(value: object) -> bytes:
    """Return `value` as JSON, with null in place of NaN and infinities."""
    return to_json(value, inf_nan_mode="null")


def encode_results(results: Iterable[object]) -> bytes:
    """Return `{"results": [...]}`. Encoding holds the GIL, so each result is encoded by itself."""
    return b'{"results":[%b]}' % b",".join(map(encode, results))


def encoding_cost(output: Output) -> int:
    """Return the work of encoding an output, in tokens."""
    arrays = (
        output.logits,
        output.prompt_logits,
        output.pooled,
        output.prompt_states,
        output.new_states,
    )
    numbers = sum(array.size for array in arrays if array is not None)
    if output.lens:
        numbers += output.lens.token_ids.size * NUMBERS_PER_LENS_TOKEN
    scores = len(output.scores) + len(output.prompt_scores or ())
    return 1 + scores + numbers // _NUMBERS_AS_COSTLY_AS_A_TOKEN


def sse(value: object) -> bytes:
    """Return `value` as one server-sent event."""
    data = encode(value)
    if not data.isascii():
        # Some clients split lines at these characters too.
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return b"data: " + data + b"\n\n"


class Json(Response):
    """A JSON response. Content that is `bytes` is taken to be JSON already."""

    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return content if isinstance(content, bytes) else encode(content)


class EventStream(Response):
    """A response of server-sent events.

    Unlike Starlette's StreamingResponse, it leaves disconnects and errors to the middleware.
    """

    media_type = "text/event-stream"

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async for chunk in self._chunks:
            if chunk:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": b""})
