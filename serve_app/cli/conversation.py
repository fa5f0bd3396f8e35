"""The history of `gptj chat`, which loses its oldest turns when it outgrows the context."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from serve_app.cli.generating import with_default_length
from serve_app.errors import RequestError

if TYPE_CHECKING:
    from serve_app.interface.blocking import BlockingMethods
    from serve_app.protocol.calls.types import Completion

DEFAULT_TOKENS = 512

Turn = tuple[str, str]
"""A user's message and the model's reply."""
Pieces = Generator["Completion", None, None]

_LENGTH_FIELDS = ("prompt", "max_tokens", "min_tokens")
"""The fields that a RequestError names when a prompt and its reply do not fit."""


class Conversation:
    """A system message and the turns so far. `notify` gets the remarks for the user."""

    def __init__(
        self,
        model: "BlockingMethods",
        system: str | None,
        options: dict[str, Any],
        notify: Callable[[str], None],
    ) -> None:
        self._model = model
        self._system = [{"role": "system", "content": system}] if system else []
        self._options = options
        self._notify = notify
        self._turns: list[Turn] = []

    def check(self) -> None:
        """Raise if no message could be answered, as when the server is down or refuses a flag."""
        self._request([], "Hi", self._options).close()

    def clear(self) -> None:
        """Forget every turn. The system message stays."""
        self._turns = []

    def answer(self, message: str, write: Callable[[str], None]) -> bool:
        """Pass the reply to `write` piece by piece, and return whether a length limit ended it.

        What was written of an interrupted reply is remembered. A refused message changes nothing.
        """
        kept, pieces = self._start(message)
        if dropped := len(self._turns) - len(kept):
            total = len(self._turns)
            self._notify(f"The context is full. Turns forgotten: the oldest {dropped} of {total}.")
        self._turns = kept
        reply = ""
        finish_reason = None
        try:
            with closing(pieces):
                for piece in pieces:
                    reply += piece.text
                    finish_reason = piece.finish_reason
                    write(piece.text)
        finally:
            if reply or finish_reason:
                self._turns.append((message, reply))
        return finish_reason == "length"

    def _start(self, message: str) -> tuple[list[Turn], Pieces]:
        """Start the reply after as many recent turns as leave room for it, and return those too.

        Half of the turns go at a time, since every cut makes the model compute the rest again.
        """
        options = with_default_length(self._options, DEFAULT_TOKENS)
        turns = self._turns
        while True:
            try:
                return turns, self._request(turns, message, options)
            except RequestError as error:
                if error.field not in _LENGTH_FIELDS or not (turns or options != self._options):
                    raise
            if turns:
                turns = turns[(len(turns) + 1) // 2 :]
            else:  # The message leaves less than the default length, so the reply gets the rest.
                options = self._options

    def _request(self, turns: list[Turn], message: str, options: dict[str, Any]) -> Pieces:
        messages = list(self._system)
        for asked, replied in turns:
            messages.append({"role": "user", "content": asked})
            messages.append({"role": "assistant", "content": replied})
        messages.append({"role": "user", "content": message})
        return self._model.stream_chat(messages, **options)
