"""Tracks what a remote call still lacks, so that it can be sent in parts, retried and resumed."""

import json
from collections import defaultdict
from typing import Any

from serve_app.errors import RequestError
from serve_app.protocol.calls.types import Answer, ModelCall
from serve_app.protocol.calls.wire import call_to_wire, from_wire

_MOST_BODY_BYTES = 2**20
"""Parts are kept well below a server's default limit, so that few are uploaded in vain."""


class Unanswered:
    """The inputs of one call that have no whole answer yet, and what their streams have given."""

    def __init__(self, call: ModelCall) -> None:
        self._call = call
        self._indices = dict.fromkeys(call.sending_order())
        """The indices of the unanswered inputs, as an ordered set."""
        self._part_size = call.most_inputs
        self._part: list[int] = []
        self._tokens: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        """The tokens that a stream has given, by input and by choice."""
        self._ended: dict[int, set[int]] = defaultdict(set)
        self._model_version: str | None = None

    def __bool__(self) -> bool:
        return bool(self._indices)

    @property
    def is_part_answered(self) -> bool:
        """Whether every input of the last part that was sent has its whole answer."""
        return self._indices.keys().isdisjoint(self._part)

    def next_part(self) -> bytes:
        """Return the request body for as many of the unanswered inputs as one request may carry."""
        self._part = self._call.first_part(self._indices, self._part_size)
        body = self._body(self._part)
        if (excess := len(body) - _MOST_BODY_BYTES) <= 0:
            return body
        # A large vector or context that all inputs share would be in every smaller part too.
        return (
            self.next_part() if excess > len(self._body(self._part[:1])) and self.halve() else body
        )

    def halve(self) -> bool:
        """Send half as many inputs at once from now on. Return False if the part was only one."""
        self._part_size = max(len(self._part) // 2, 1)
        return len(self._part) > 1

    def take(self, event: dict[str, Any]) -> list[Answer]:
        """Record one of the server's events, and return its answers."""
        self._model_version = event["model_version"]
        answers = [from_wire(self._call, *answer) for answer in event["answers"]]
        if self._call.stream:
            return [answer for answer in answers if self._take_piece(answer)]
        for index, _ in answers:
            del self._indices[index]
        return answers

    def _take_piece(self, answer: Answer) -> bool:
        """Record a stream's piece. Return False if it repeats a choice that ended with no token."""
        index, piece = answer
        if index not in self._indices or piece.index in self._ended[index]:
            return False
        self._tokens[index][piece.index] += piece.token_ids
        if piece.finish_reason:
            self._ended[index].add(piece.index)
            if len(self._ended[index]) == self._choices:
                del self._indices[index], self._tokens[index], self._ended[index]
        return True

    @property
    def _choices(self) -> int:
        return int(self._call.options.get("n") or 1)

    def _body(self, part: list[int]) -> bytes:
        body = call_to_wire(self._call, part)
        if not self._tokens.keys().isdisjoint(part):
            begun = [self._tokens.get(index, {}) for index in part]
            tokens = [own.get(choice, []) for own in begun for choice in range(self._choices)]
            body["resume"] = {"system_fingerprint": self._model_version, "token_ids": tokens}
        try:
            return json.dumps(body, separators=(",", ":")).encode()
        except TypeError as error:
            raise RequestError("arguments", f"cannot be sent to a server: {error}") from None
