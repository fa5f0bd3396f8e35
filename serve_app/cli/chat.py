"""`gptj chat`, a conversation in the terminal."""

import re
import sys
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import typer

from serve_app.cli.console import show, standard_input
from serve_app.cli.conversation import DEFAULT_TOKENS, Conversation
from serve_app.cli.generating import (
    Model,
    Url,
    generation_options,
    max_tokens_flag,
    model_opener,
    with_generation_flags,
)
from serve_app.cli.tables import printable
from serve_app.errors import GptjError, RequestError, say

_HELP = (
    "Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D or /exit leaves. "
    "End a line with \\ to continue it."
)
_CUT_SHORT = "The reply was cut short by --max-tokens or by the end of the context."
_COMMAND = re.compile(r"/[a-z?]+")
_UNSTREAMED = ("best_of", "num_beams", "length_penalty", "early_stopping")


@with_generation_flags(*_UNSTREAMED, "truncate_prompt_tokens")
def chat(
    model: Model = None,
    url: Url = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    max_tokens: Annotated[int | None, max_tokens_flag(DEFAULT_TOKENS)] = None,
    **given: Any,
) -> None:
    """Talk to a model in this process or on a server. Piped input is one message."""
    options = generation_options(given, max_tokens)
    open_model = model_opener(model, url, given)
    piped = None if sys.stdin.isatty() else standard_input()
    if piped is not None and not piped.strip():
        raise RequestError("standard input", "is empty. Pipe a message in, or use a terminal")
    with open_model() as llm:
        conversation = Conversation(llm, system, options, say)
        if piped is None:
            _converse(conversation)
        else:
            is_cut = conversation.answer(piped, show)
            show("\n")
            if is_cut:
                say(_CUT_SHORT)


def _converse(conversation: Conversation) -> None:
    """Answer the user's messages until they leave. A failed message does not end the program."""
    conversation.check()
    _enable_line_editing()
    say(_HELP)
    while True:
        try:
            message = _read_message()
            if (command := message.strip()) == "/exit":
                return
            if command == "/clear":
                conversation.clear()
                say("The conversation starts afresh.")
            elif _COMMAND.fullmatch(command):
                say(_HELP)
            elif command:
                _reply(conversation, message)
        except KeyboardInterrupt:
            show("\n")
        except EOFError:
            show("\n")
            return
        except (GptjError, UnicodeDecodeError) as error:
            say(f"error: {printable(error)}")


def _reply(conversation: Conversation, message: str) -> None:
    try:
        is_cut = conversation.answer(message, partial(show, for_terminal=True))
    except KeyboardInterrupt:
        is_cut = False
    finally:
        show("\n")
    if is_cut:
        say(_CUT_SHORT)


def _enable_line_editing() -> None:
    """Give `input` editing keys and a history, and make a pasted text one message."""
    with suppress(ImportError):  # Some builds of Python have no readline.
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")


def _read_message() -> str:
    message = input("> ")
    while message.endswith("\\"):
        message = message[:-1] + "\n" + input(". ")
    return message
