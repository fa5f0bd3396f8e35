"""OpenAI's POST /v1/responses, with no stored state: each request brings its whole history."""

from typing import Annotated, Any, Literal

import fastapi
from pydantic import Field

from serve_app.api.bodies import documented_body, expected, with_options
from serve_app.api.call import Call
from serve_app.api.dialects.openai.conversation import ConversationBody, conversation
from serve_app.api.dialects.openai.errors import DOCUMENTED_ERRORS
from serve_app.api.dialects.openai.generating import NO_EFFECT
from serve_app.api.dialects.openai.response_writer import ResponseWriter
from serve_app.api.served_model import ServedModel
from serve_app.errors import RequestError
from serve_app.protocol.options import MAX_LOGPROBS, Options

router = fastapi.APIRouter(tags=["openai"], responses=DOCUMENTED_ERRORS)

_NO_STATE = "this server stores nothing. Send the whole conversation as input"
_UNSUPPORTED = {
    "previous_response_id": _NO_STATE,
    "conversation": _NO_STATE,
    "prompt": "this server stores no prompts. Send its text as instructions",
    "background": "this server stores nothing. Wait for the reply, or stream it",
    "context_management": "this server does not compact a conversation. Use truncation",
    "moderation": "this server has no moderation",
}
_LOGPROBS = "message.output_text.logprobs"
_TRUNCATED_REPLY_SHARE = 4
"""With no `max_output_tokens`, truncation keeps a quarter of the context for the reply."""


class ResponsesBody(ConversationBody):
    input: Annotated[str | list[Any], expected("a string or a list of items")] = Field(
        examples=["Hello!"]
    )
    instructions: str | None = Field(None, description="A system message, which goes first.")
    max_output_tokens: int | None = Field(
        None, ge=1, description="The most tokens to generate. By default, all that fit."
    )
    text: dict[str, Any] = Field({}, description="`text.format` may ask for JSON.")
    stream: bool = Field(False, description="Send the reply as server-sent events.")
    include: list[str] = Field([], description=f"Only {_LOGPROBS} has an effect.")
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    truncation: Literal["auto", "disabled"] = Field(
        "disabled", description="`auto` drops the oldest turns if the prompt is too long."
    )
    max_tool_calls: int | None = NO_EFFECT
    reasoning: dict[str, Any] | None = NO_EFFECT
    storage_routing: dict[str, Any] | None = NO_EFFECT
    stream_options: dict[str, Any] | None = NO_EFFECT
    user: str | None = NO_EFFECT

    own_names = {"max_tokens": "max_output_tokens"}  # noqa: RUF012

    def options(self, **overrides: Any) -> Options:
        if unknown := sorted(self.text.keys() - {"format", "verbosity"}):
            raise RequestError("text", f"takes format and verbosity, not {unknown!a:.100}")
        scored = self.top_logprobs or _LOGPROBS in self.include
        return super().options(
            max_tokens=self.max_output_tokens,
            logprobs=self.top_logprobs or 0 if scored else None,
            response_format=_response_format(self.text.get("format")),
            **overrides,
        )


_BODY = with_options(
    ResponsesBody,
    skip=["max_tokens", "logprobs", "response_format", "n"],
    skip_special_tokens=True,
)


@router.post("/v1/responses", openapi_extra=documented_body(_BODY))
async def responses(http: fastapi.Request) -> fastapi.Response:
    """Generate the assistant's next turn. The reply and its events are those of OpenAI's SDK."""
    return await (await Call.of(http).read(_translate, slow=True)).response()


def _translate(call: Call, given: dict[str, Any], model: ServedModel) -> ResponseWriter:
    call.field_names |= {
        "prompt": "input",
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text",
    }
    for name, advice in _UNSUPPORTED.items():
        if given.pop(name, None):
            raise RequestError(name, f"is not supported: {advice}")
    processor = model.processor
    body = _BODY.read(call, given, model)
    options = body.options()
    most_tokens = None
    if body.truncation == "auto" and not options.truncate_prompt_tokens:
        room = processor.room(options)
        reply = body.max_output_tokens or room // _TRUNCATED_REPLY_SHARE
        most_tokens = max(room - reply, 1)
    turn = conversation(
        call, processor, body, _messages(body), options, most_tokens=most_tokens, stream=body.stream
    )
    echoed = {
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata or {},
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": {"format": {"type": "text"}} | body.text,
        "tool_choice": body.tool_choice or "auto",
        "tools": body.tools or [],
        "truncation": body.truncation,
    }
    return ResponseWriter(call, model, turn, echoed)


def _response_format(given: Any) -> dict[str, Any] | None:
    """Convert `text.format` to chat's `response_format`, which nests the schema's fields."""
    if not isinstance(given, dict | None):
        raise RequestError("text", "format must be an object")
    if given and given.get("type") == "json_schema":
        described = {key: value for key, value in given.items() if key != "type"}
        return {"type": "json_schema", "json_schema": described}
    return given


def _messages(body: ResponsesBody) -> list[Any]:
    """Convert `instructions` and the items of `input` to chat messages."""
    messages: list[Any] = []
    if body.instructions:
        messages.append({"role": "system", "content": body.instructions})
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for index, item in enumerate(items):
        match item:
            case {"type": "function_call"}:
                if not (messages and messages[-1].get("role") == "assistant"):
                    messages.append({"role": "assistant"})
                call = {"id": item.get("call_id"), "function": item}
                messages[-1].setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "output": output}:
                messages.append(
                    {"role": "tool", "tool_call_id": item.get("call_id"), "content": output}
                )
            case {"type": "reasoning"}:
                pass  # Another model's reasoning is not part of the conversation.
            case {"role": role} if item.get("type") in (None, "message"):
                messages.append({"role": role, "content": item.get("content")})
            case {"type": "item_reference"}:
                advice = "Send the items themselves: the Vercel AI SDK does with store: false"
                raise RequestError("input", f"item_reference is not supported. {advice}")
            case _:
                kinds = "messages, function_call and function_call_output"
                raise RequestError("input", f"takes {kinds}, not {item!a:.60} (at index {index})")
    return messages
