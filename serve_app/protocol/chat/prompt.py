"""Renders a conversation with a chat template, in transformers' sandbox, to make its prompt."""

import secrets
from typing import Any

from serve_app.errors import RequestError
from serve_app.protocol.chat.formats import ChatFormat
from serve_app.protocol.chat.messages import Message
from serve_app.protocol.chat.tools import ToolUse
from serve_app.protocol.input_processor import InputProcessor, Prompt
from serve_app.protocol.options import Options


def render(chat: ChatFormat, messages: list[Message], **how: Any) -> str:
    """Render the messages with the chat template, or raise RequestError if the template fails.

    Further keyword arguments are passed to the template as variables.
    """
    from transformers.utils.chat_template_utils import render_jinja_template

    variables: dict[str, Any] = {**chat.special_tokens, **how}
    try:
        rendered = render_jinja_template([messages], chat_template=chat.template, **variables)
    except Exception as error:  # A template is a program, and may raise anything.
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise RequestError(
            "messages", f"{chat.description} failed on these messages: {cause}"
        ) from None
    return str(rendered[0][0])


def chat_prompt(
    processor: InputProcessor,
    chat: ChatFormat,
    messages: list[Message],
    *,
    invite: bool = True,
    carry_on: bool = False,
    use: ToolUse | None = None,
) -> Prompt:
    """Render a conversation into a prompt.

    The prompt is text, unless a message contains the name of a special token, such as
    `<|endoftext|>`. Then it is token ids.

    Such a name is encoded as ordinary text, so that no message can forge a turn. `invite` is
    transformers' `add_generation_prompt`, and `carry_on` its `continue_final_message`.
    """
    mark = secrets.token_hex(8)

    def marked(value: Any) -> Any:
        if isinstance(value, dict):
            return {marked(key): marked(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(marked, value))
        return processor.tokenizer.break_special(value, mark) if isinstance(value, str) else value

    use = use or ToolUse()
    try:
        messages, tools = map(marked, use.shown(messages, chat))
    except RecursionError:
        raise RequestError("messages", "a tool or a call is nested too deeply") from None
    text = render(
        chat,
        messages,
        tools=tools or None,
        add_generation_prompt=invite and not carry_on,
        continue_final_message=carry_on,
    )
    if mark not in text:
        return text
    return [token for piece in text.split(mark) for token in processor.tokens(piece, "messages")]


def with_chat_stops(processor: InputProcessor, options: Options) -> Options:
    """Return the options with the chat format's stop strings and stop tokens added.

    Options with `ignore_eos` are returned unchanged.
    """
    if options.ignore_eos:
        return options
    chat = processor.chat_format(options)
    return options.but(
        stop=(*options.stop, *chat.stop),
        stop_token_ids=(*options.stop_token_ids, *chat.stop_token_ids),
    )
