"""Formats a reply of /v1/responses: its output items, and the stream events that build them."""

import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import Any

import fastapi

from serve_app.api.call import Call
from serve_app.api.dialects.openai.conversation import scored_tokens
from serve_app.api.replies import EventStream, Json, encode, sse
from serve_app.api.served_model import ServedModel
from serve_app.protocol.chat.conversation import Conversation
from serve_app.protocol.chat.reply import CallPiece
from serve_app.protocol.messages import Output


class ResponseWriter:
    """Runs one request, and builds its response object as the outputs arrive.

    An unstreamed reply is the object that a stream's last event carries, so the same code builds
    both. `echoed` holds the request's fields that the response repeats.
    """

    def __init__(
        self, call: Call, model: ServedModel, turn: Conversation, echoed: dict[str, Any]
    ) -> None:
        self._call = call
        self._request = turn.request
        self._reader = turn.reader()
        self._calls_only = turn.use.forced
        self._tokenizer = model.processor.tokenizer
        self._items: list[dict[str, Any]] = []
        self._events: list[bytes] = []
        self._sequence_number = 0
        options = turn.request.options
        self._response: dict[str, Any] = echoed | {
            "id": f"resp_{call.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name_for(turn.request),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "store": False,
            "temperature": options.temperature,
            "top_p": options.top_p,
            "output": self._items,
            "usage": None,
        }

    async def response(self) -> fastapi.Response:
        call = self._call
        if self._request.stream:
            batches = await call.start([self._request])
            call.dialect = replace(call.dialect, frame=self._error_event)
            return EventStream(self._stream(batches))
        [output] = await call.finish([self._request])

        def whole() -> bytes:
            self._add(output)
            return encode(self._response)

        return Json(await call.write(whole, len(output.scores)))

    async def _stream(self, batches: AsyncIterator[list[Output]]) -> AsyncIterator[bytes]:
        self._emit("response.created", response=self._response)
        self._emit("response.in_progress", response=self._response)
        yield self._chunks([])
        async for outputs in batches:
            size = sum(1 + len(output.scores) for output in outputs)
            yield await self._call.write(partial(self._chunks, outputs), size)

    def _chunks(self, outputs: list[Output]) -> bytes:
        for output in outputs:
            self._add(output)
        events, self._events = self._events, []
        return b"".join(events)

    def _error_event(self, body: Any) -> bytes:
        """Return the event for an error in mid-stream, with the error's fields given twice.

        OpenAI's SDK declares them at the event's top level, but raises only if it finds `error`.
        """
        fields = {name: body["error"][name] for name in ("code", "message", "param")}
        self._emit("error", **fields, **body)
        return self._chunks([])

    def _emit(self, kind: str, **fields: Any) -> None:
        """Queue a stream event. This does nothing for an unstreamed request."""
        if self._request.stream:
            event = {"type": kind, "sequence_number": self._sequence_number, **fields}
            self._events.append(b"event: %b\n%b" % (kind.encode(), sse(event)))
            self._sequence_number += 1

    def _add(self, output: Output) -> None:
        piece = self._reader.read(output.text, output.finish_reason)
        is_empty = output.finish_reason and not (self._items or piece.calls)
        if not self._calls_only and (piece.text or output.scores or is_empty):
            self._add_text(piece.text, output)
        for call in piece.calls:
            self._add_call(call)
        if output.finish_reason:
            self._finish(cut_short=output.finish_reason == "length")

    def _add_text(self, text: str, output: Output) -> None:
        if not self._items:  # Text only ever comes before the calls.
            self._open("msg", {"type": "message", "role": "assistant", "content": []})
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            self._emit("response.content_part.added", **self._place, content_index=0, part=part)
            self._items[0]["content"].append(part)
        [part] = self._items[0]["content"]
        scores = scored_tokens(self._tokenizer, output.scores, self._request.options.logprobs or 0)
        part["text"] += text
        part["logprobs"] += scores
        self._emit(
            "response.output_text.delta",
            **self._place,
            content_index=0,
            delta=text,
            logprobs=scores,
        )

    def _add_call(self, piece: CallPiece) -> None:
        if piece.name:
            self._close("completed")
            call_id = f"call_{secrets.token_hex(12)}"
            item = {"type": "function_call", "call_id": call_id, "name": piece.name}
            self._open("fc", item | {"arguments": ""})
        self._items[-1]["arguments"] += piece.arguments
        self._emit("response.function_call_arguments.delta", **self._place, delta=piece.arguments)

    @property
    def _place(self) -> dict[str, Any]:
        """The fields by which an event refers to the current output item."""
        return {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}

    def _open(self, prefix: str, item: dict[str, Any]) -> None:
        item |= {"id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress"}
        self._emit("response.output_item.added", output_index=len(self._items), item=item)
        self._items.append(item)

    def _close(self, status: str) -> None:
        if not self._items:
            return
        item = self._items[-1]
        item["status"] = status
        if item["type"] == "message":
            [part] = item["content"]
            place = self._place | {"content_index": 0}
            self._emit(
                "response.output_text.done", **place, text=part["text"], logprobs=part["logprobs"]
            )
            self._emit("response.content_part.done", **place, part=part)
        else:
            call = {"name": item["name"], "arguments": item["arguments"]}
            self._emit("response.function_call_arguments.done", **self._place, **call)
        self._emit("response.output_item.done", output_index=len(self._items) - 1, item=item)

    def _finish(self, *, cut_short: bool) -> None:
        usage = self._call.usage
        status = "incomplete" if cut_short else "completed"
        self._close(status)
        self._response["status"] = status
        if cut_short:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.new_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.prompt_tokens + usage.new_tokens,
        }
        self._emit(f"response.{status}", response=self._response)
