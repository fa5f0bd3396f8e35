"""Turns a conversation and its tools into a request, for chat completions and for responses."""

from dataclasses import replace
from typing import Any

from pydantic import Field
from typing_extensions import TypedDict

from serve_app.api.call import Call
from serve_app.api.dialects.openai.generating import NO_EFFECT
from serve_app.api.dialects.openai.models import ModelBody
from serve_app.api.limits import within_limits
from serve_app.protocol.chat.conversation import Conversation, next_turn
from serve_app.protocol.chat.tools import tool_use
from serve_app.protocol.input_processor import InputProcessor
from serve_app.protocol.messages import TokenScore
from serve_app.protocol.options import Options
from serve_app.protocol.tokenizer import Tokenizer


class ConversationBody(ModelBody):
    tools: list[Any] | None = Field(None, description="Functions that the model may call.")
    tool_choice: str | dict[str, Any] | None = Field(
        None, description="`none`, `auto`, `required`, or an object that names a function."
    )
    metadata: dict[str, Any] | None = NO_EFFECT
    parallel_tool_calls: bool | None = Field(
        None, description="If false, the model makes at most one call."
    )
    prompt_cache_key: str | None = NO_EFFECT
    prompt_cache_options: dict[str, Any] | None = NO_EFFECT
    prompt_cache_retention: str | None = NO_EFFECT
    safety_identifier: str | None = NO_EFFECT
    service_tier: str | None = NO_EFFECT
    store: bool | None = NO_EFFECT


class Alternative(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ScoredToken(Alternative):
    top_logprobs: list[Alternative]


def scored_tokens(tokenizer: Tokenizer, scores: list[TokenScore], top: int) -> list[ScoredToken]:
    def described(token: int, logprob: float) -> Alternative:
        data = tokenizer.token_bytes(token)
        return Alternative(token=tokenizer.label(token), logprob=logprob, bytes=list(data))

    return [
        {
            **described(score.token, score.logprob),
            "top_logprobs": [described(*other) for other in score.top[:top]],
        }
        for score in scores
    ]


def conversation(
    call: Call,
    processor: InputProcessor,
    body: ConversationBody,
    messages: list[Any],
    options: Options,
    **how: Any,
) -> Conversation:
    """Check a body's tools, and make the request for the next turn. `how` is for `next_turn`."""
    chat = processor.chat_format(options)
    use = tool_use(
        body.tools, body.tool_choice, chat, parallel=body.parallel_tool_calls is not False
    )
    if use.forced:
        call.field_names["structured_outputs"] = "tools"
    turn = next_turn(processor, messages, options, use, cut=call.service.settings.lenient, **how)
    return replace(turn, request=within_limits([turn.request])[0])
