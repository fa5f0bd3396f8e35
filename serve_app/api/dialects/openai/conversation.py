"""Turns a conversation and its tools into a request, for chat completions and for responses."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import Field
from typing_extensions import TypedDict

from serve_app.api.call import Call
from serve_app.api.dialects.openai.generating import NO_EFFECT
from serve_app.api.dialects.openai.models import ModelBody
from serve_app.api.limits import within_limits
from serve_app.protocol.chat.formats import ChatFormat
from serve_app.protocol.chat.messages import checked_messages
from serve_app.protocol.chat.prompt import chat_prompt, with_chat_stops
from serve_app.protocol.chat.reply import ReplyReader, ReplyText
from serve_app.protocol.chat.tools import ToolUse, tool_use
from serve_app.protocol.chat.truncation import shortened
from serve_app.protocol.input_processor import InputProcessor
from serve_app.protocol.messages import Request, TokenScore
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


@dataclass(frozen=True)
class Conversation:
    """The request for the assistant's next turn, with what is needed to parse its output."""

    request: Request
    chat: ChatFormat
    use: ToolUse
    carries_on: bool
    """True if the output continues the last message, and does not begin a new one."""

    def reader(self) -> ReplyReader:
        """Return a new parser that splits one choice's output into text and tool calls."""
        constrained = bool(self.request.grammar or self.request.pending_constraint)
        text = ReplyText(self.chat, constrained=constrained, begun=self.carries_on)
        return ReplyReader(text, self.use)


def conversation(
    call: Call,
    processor: InputProcessor,
    body: ConversationBody,
    messages: list[Any],
    options: Options,
    *,
    invite: bool = True,
    carry_on: bool = False,
    most_tokens: int | None = None,
    **how: Any,
) -> Conversation:
    """Render `messages` with the chat template, and make the request for the next turn.

    `invite` and `carry_on` are transformers' `add_generation_prompt` and `continue_final_message`.
    If the prompt has more than `most_tokens` tokens, its oldest turns are dropped. `how` is passed
    to `InputProcessor.maker`.
    """
    chat = processor.chat_format(options)
    use = tool_use(
        body.tools, body.tool_choice, chat, parallel=body.parallel_tool_calls is not False
    )
    if use.forced:
        call.field_names["structured_outputs"] = "tools"
    make = processor.maker(
        use.applied(with_chat_stops(processor, options)),
        cut=call.service.settings.lenient,
        default_tokens=None,
        **how,
    )
    checked = checked_messages(messages)
    render = partial(chat_prompt, processor, chat, invite=invite, carry_on=carry_on, use=use)
    prompt = shortened(processor, render, checked, most_tokens) if most_tokens else render(checked)
    [request] = within_limits([make(prompt)])
    return Conversation(request, chat, use, carry_on)
