"""Runs a chat template in transformers' sandbox, and tokenises what it writes."""

import secrets
from typing import Any

from serve_app.errors import RequestError
from serve_app.protocol.chat.formats import ChatFormat
from serve_app.protocol.chat.messages import Message
from serve_app.protocol.input_processor import InputProcessor, Prompt
from serve_app.protocol.options import Options


def render(chat: ChatFormat, messages: list[Message], **how: bool) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    variables: dict[str, Any] = {**chat.special_tokens, **how}
    try:
        rendered = render_jinja_template([messages], chat_template=chat.template, **variables)
    except Exception as error:  # A template is a program, and may raise anything.
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise RequestError("messages", f"{chat.description} failed on them: {cause}") from None
    return str(rendered[0][0])


def chat_prompt(
    processor: InputProcessor,
    chat: ChatFormat,
    messages: list[Message],
    *,
    invite: bool = True,
    carry_on: bool = False,
) -> Prompt:
    """A special token's name in a message stays text, so that no one can forge a turn."""
    mark = secrets.token_hex(8)
    marked = [
        {key: processor.tokenizer.break_special(text, mark) for key, text in message.items()}
        for message in messages
    ]
    text = render(
        chat,
        marked,
        add_generation_prompt=invite and not carry_on,
        continue_final_message=carry_on,
    )
    if mark not in text:
        return text
    return [token for piece in text.split(mark) for token in processor.tokens(piece, "messages")]


def with_chat_stops(processor: InputProcessor, options: Options) -> Options:
    """Also ends where the format's turn does."""
    if options.ignore_eos:
        return options
    chat = processor.chat_format(options)
    return options.but(
        stop=(*options.stop, *chat.stop),
        stop_token_ids=(*options.stop_token_ids, *chat.stop_token_ids),
    )


class ReplyText:
    """A reply's pieces, without the whitespace that a format of plain words puts around it."""

    def __init__(self, chat: ChatFormat, *, constrained: bool, begun: bool = False) -> None:
        self._trims = bool(chat.stop) and not constrained
        self._begun = begun
        self._held = ""

    def read(self, piece: str) -> str:
        if not self._trims:
            return piece
        text = self._held + piece if self._begun else piece.lstrip()
        certain = text.rstrip()
        self._begun = self._begun or bool(certain)
        self._held = text[len(certain) :]
        return certain
