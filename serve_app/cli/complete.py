"""`gptj complete`, which prints a running server's continuation of a prompt."""

import json
import re
import sys
from typing import Annotated, Any

import typer

from serve_app.cli.flags import with_flags
from serve_app.cli.status import Url
from serve_app.errors import RequestError, say
from serve_app.protocol.constraints.forms import constraint_of
from serve_app.protocol.options import Options
from serve_app.settings.api import DEFAULT_URL

_DEFAULT_TOKENS = 128
_MAX_INPUT_BYTES = 16 * 2**20
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@with_flags(Options, skip=("n", "logprobs"))
def complete(
    text: Annotated[
        str, typer.Argument(help="The prompt. With -, standard input without its last line break.")
    ] = "-",
    url: Url = DEFAULT_URL,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            help="The most tokens to generate.",
            show_default=f"{_DEFAULT_TOKENS}, or the end of a constraint",
            rich_help_panel="Generation",
        ),
    ] = None,
    **given: Any,
) -> None:
    """Stream a running server's continuation of a text."""
    from serve_app.client import Client

    given = Options.from_text({**given, "max_tokens": max_tokens})
    options = Options.of(given)
    if max_tokens is None and not constraint_of(options):
        given["max_tokens"] = max(_DEFAULT_TOKENS, options.min_tokens)
    with Client(url) as client:
        prompt = _standard_input() if text == "-" else text
        for piece in (client.generate if options.ranked else client.stream)(prompt, **given):
            _show(piece.text)
    _show("\n")


def _standard_input() -> str:
    if sys.stdin.isatty():
        say("Type a prompt, then Ctrl-D on a new line.")
    data = sys.stdin.buffer.read(_MAX_INPUT_BYTES + 1)
    if len(data) > _MAX_INPUT_BYTES:
        raise RequestError("standard input", f"is over the limit of {_MAX_INPUT_BYTES} bytes")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        problem = f"byte {error.start} is not valid {error.encoding}; save the text as UTF-8"
        raise RequestError("standard input", problem) from None
    return re.sub(r"\r\n?", "\n", text).removesuffix("\n")


def _show(text: str) -> None:
    """Write generated text to standard output, escaping control characters on a terminal."""
    if sys.stdout.isatty():
        # A model can write escape sequences, which a terminal would obey.
        text = _CONTROL_CHARACTER.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
        sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "replace"))
    else:
        sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()
