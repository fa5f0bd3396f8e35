"""Reads a prompt from standard input, and writes generated text to standard output."""

import json
import re
import sys

from serve_app.errors import RequestError, say

_MAX_INPUT_BYTES = 16 * 2**20
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def standard_input() -> str:
    """Return all of standard input, with Unix line breaks and without the last one."""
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


def show(text: str, *, for_terminal: bool = False) -> None:
    """Write generated text to standard output, escaping control characters on a terminal.

    `for_terminal` escapes them in a pipe too, for output that reaches a terminal through `tee`.
    """
    if for_terminal or sys.stdout.isatty():
        # A model can write escape sequences, which a terminal would obey.
        text = _CONTROL_CHARACTER.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
        sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "replace"))
    else:
        sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()
