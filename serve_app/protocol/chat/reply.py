"""Parses a chat's reply into text and tool calls, incrementally as it is streamed."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from serve_app.protocol.chat.formats import ChatFormat
from serve_app.protocol.chat.tools import CALL_END, CALL_START, ToolUse

_NAMED_CALL = re.compile(r'\{"name": "([^"]+)", "arguments": ')
"""The start of a forced call among several tools, exactly as its grammar writes it."""
_CALL_END = re.compile(rf"\s*(?:{CALL_END}|\Z)")


class CallPiece(NamedTuple):
    """A streamed delta of one tool call. `number` is the call's index in the reply."""

    number: int
    name: str | None
    """The function's name in a call's first piece, and None in the later pieces."""
    arguments: str


class ReplyPiece(NamedTuple):
    """One streamed delta of a reply: its new text, and its new fragments of tool calls."""

    text: str = ""
    calls: tuple[CallPiece, ...] = ()


class ReplyText:
    """Strips leading and trailing whitespace from a streamed reply.

    This is done only for chat formats that have stop strings.

    Constrained text is never stripped. With `begun`, the reply continues a message, and keeps its
    leading whitespace.
    """

    def __init__(self, chat: ChatFormat, *, constrained: bool, begun: bool = False) -> None:
        self._trims = bool(chat.stop) and not constrained
        self._begun = begun
        self._held = ""

    def read(self, piece: str) -> str:
        """Return the text to send for a newly generated chunk of text.

        Trailing whitespace is held back, and is sent only if more text follows it.
        """
        if not self._trims:
            return piece
        text = self._held + piece if self._begun else piece.lstrip()
        certain = text.rstrip()
        self._begun = self._begun or bool(certain)
        self._held = text[len(certain) :]
        return certain


class ReplyReader:
    """Parses one choice's streamed text into content and tool calls.

    The result does not depend on how the text was cut into chunks.
    """

    def __init__(self, text: ReplyText, use: ToolUse) -> None:
        self._text = text
        self._use = use
        self._held = self._whole = ""
        self.calls = 0
        """The number of tool calls begun so far."""

    def read(self, piece: str, finish_reason: str | None) -> ReplyPiece:
        if self._use.forced:
            return ReplyPiece(calls=self._forced_call(piece, finish_reason))
        if not self._use.tools:
            return ReplyPiece(self._text.read(piece))
        self._held += piece
        if finish_reason:
            return self._tagged_calls()
        # Hold everything from a start tag on, since only the whole reply shows if it is a call.
        starts = (at for at in range(len(self._held)) if _may_start_call(self._held[at:]))
        certain = next(starts, len(self._held))
        text, self._held = self._held[:certain], self._held[certain:]
        return ReplyPiece(self._text.read(text))

    def _forced_call(self, piece: str, finish_reason: str | None) -> tuple[CallPiece, ...]:
        """Return the tool call's delta for a chunk of text, when `tool_choice` requires a call.

        With one tool, the generated text is the arguments. With several, it is a JSON object of the
        name and the arguments, whose wrapping is removed here.
        """
        name = None if self.calls else self._use.tools[0].name
        if len(self._use.tools) > 1:
            self._whole += piece
            text = self._held = self._held + piece
            if not self.calls:
                if (start := _NAMED_CALL.match(text)) is None:
                    return ()
                name, text = start[1], text[start.end() :]
            # The last brace closes the call itself, unless the reply was cut short.
            is_cut = finish_reason == "length" and not _is_whole_json(self._whole)
            piece = text if is_cut else text.removesuffix("}")
            self._held = text[len(piece) :]
        self.calls = 1
        return (CallPiece(0, name, piece),) if name or piece else ()

    def _tagged_calls(self) -> ReplyPiece:
        """Parse the `<tool_call>` blocks in the held-back text, once the reply has ended.

        A block that is invalid, or that names an unknown tool, is returned as ordinary text.
        """
        calls: list[CallPiece] = []
        names = [tool.name for tool in self._use.tools]
        text, rest = "", self._held
        while CALL_START in rest:
            before, _, rest = rest.partition(CALL_START)
            text += before
            if call := _leading_call(rest, names):
                name, arguments, rest = call
                calls.append(CallPiece(len(calls), name, json.dumps(arguments)))
                if not self._use.parallel:  # No stop string ends calls that share a line.
                    rest = ""
            else:
                text += CALL_START
        text += rest
        self.calls = len(calls)
        return ReplyPiece(self._text.read(text.rstrip() if calls else text), tuple(calls))


def _leading_call(text: str, names: list[str]) -> tuple[str, dict[str, Any], str] | None:
    """Parse the text after a `<tool_call>` tag into (name, arguments, the text after the call).

    Returns None unless the text is a valid call of a tool in `names`. The JSON is parsed before the
    end tag is looked for, since a string in the JSON may hold that tag.
    """
    text = text.lstrip()
    with suppress(ValueError, RecursionError):
        call, length = json.JSONDecoder().raw_decode(text)
        end = _CALL_END.match(text, length)
        if end and isinstance(call, dict) and call.get("name") in names:
            # Arguments under some other key must not be taken for a call that has none.
            arguments = {} if call.keys() == {"name"} else call.get("arguments")
            if isinstance(arguments, str):  # As OpenAI writes them.
                arguments = json.loads(arguments)
            if isinstance(arguments, dict):
                return call["name"], arguments, text[end.end() :]
    return None


def _is_whole_json(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        json.loads(text)
        return True
    return False


def _may_start_call(text: str) -> bool:
    """Whether `text` begins with `<tool_call>`, or is a prefix of that tag."""
    return CALL_START.startswith(text[: len(CALL_START)])
