"""Turns a conversation and its tools into the request for the assistant's next turn."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from serve_app.protocol.chat.formats import ChatFormat
from serve_app.protocol.chat.messages import checked_messages
from serve_app.protocol.chat.prompt import chat_prompt, with_chat_stops
from serve_app.protocol.chat.reply import ReplyReader, ReplyText
from serve_app.protocol.chat.tools import ToolUse
from serve_app.protocol.chat.truncation import shortened
from serve_app.protocol.input_processor import InputProcessor
from serve_app.protocol.messages import Request
from serve_app.protocol.options import Options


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


def next_turn(
    processor: InputProcessor,
    messages: Any,
    options: Options,
    use: ToolUse,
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
    with_stops = use.applied(with_chat_stops(processor, options))
    make = processor.maker(with_stops, default_tokens=None, **how)
    checked = checked_messages(messages)
    render = partial(chat_prompt, processor, chat, invite=invite, carry_on=carry_on, use=use)
    prompt = shortened(processor, render, checked, most_tokens) if most_tokens else render(checked)
    return Conversation(make(prompt), chat, use, carry_on)
