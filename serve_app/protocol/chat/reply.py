"""Reads a chat's reply as it is generated: its text, and its tool calls."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from serve_app.protocol.chat.formats import ChatFormat
from serve_app.protocol.chat.tools import CALL_END, CALL_START, ToolUse

_NAMED_CALL = re.compile(r'\{"name": "([^"]+)", "arguments": ')
"""How the grammar of a call among several tools makes it begin."""
_CALL_END = re.compile(rf"\s*(?:{CALL_END}|\Z)")


class CallPiece(NamedTuple):
    number: int
    name: str | None
    """Only in a call's first piece."""
    arguments: str


class ReplyPiece(NamedTuple):
    text: str = ""
    calls: tuple[CallPiece, ...] = ()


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


class ReplyReader:
    """One choice's reply. Its pieces add up to the same, however the text was cut."""

    def __init__(self, text: ReplyText, use: ToolUse) -> None:
        self._text = text
        self._use = use
        self._held = self._whole = ""
        self.calls = 0
        """How many have begun."""

    def read(self, piece: str, finish_reason: str | None) -> ReplyPiece:
        if self._use.forced:
            return ReplyPiece(calls=self._forced_call(piece, finish_reason))
        if not self._use.tools:
            return ReplyPiece(self._text.read(piece))
        self._held += piece
        if finish_reason:
            return self._marked_calls()
        # All from a call's mark on is kept back, since it may yet turn out to be no call.
        starts = (at for at in range(len(self._held)) if _may_start_call(self._held[at:]))
        certain = next(starts, len(self._held))
        text, self._held = self._held[:certain], self._held[certain:]
        return ReplyPiece(self._text.read(text))

    def _forced_call(self, piece: str, finish_reason: str | None) -> tuple[CallPiece, ...]:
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

    def _marked_calls(self) -> ReplyPiece:
        """Whatever is not a valid call of an offered tool stays text."""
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
    """The name and arguments of the call that the text starts with, and what follows its end mark.

    The JSON is read first, since one of its strings may hold that mark.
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
    return CALL_START.startswith(text[: len(CALL_START)])
