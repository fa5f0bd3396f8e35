"""Incremental detokenisation, which holds back partial characters and possible stop strings."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field

from serve_app.protocol.messages import FinishReason, Request
from serve_app.protocol.spelling import Spelling
from serve_app.protocol.tokenizer import Tokenizer


@dataclass(slots=True)
class TextState:
    """The detokenizer's state for one text. It is never mutated, so beams can share it."""

    tokens: int = 0
    """The number of tokens read."""
    spelling: Spelling = field(default_factory=Spelling)
    held: str = ""
    """Text that is withheld because it may be the start of a stop string."""
    finish_reason: FinishReason | None = None


class Detokenizer:
    """Turns one request's tokens into text, and finds where a stop or the length limit ends it.

    The state of each text is in a `TextState`, so one detokenizer serves all choices and beams.
    """

    def __init__(self, request: Request, tokenizer: Tokenizer, end_tokens: Iterable[int]) -> None:
        self.request = request
        self._tokenizer = tokenizer
        options = request.options
        self._silent_ends = set(() if options.ignore_eos else end_tokens)
        """The model's end tokens, whose text is left out even with `include_stop_str_in_output`."""
        self.ends = self._silent_ends.union(options.stop_token_ids)
        self._stops = sorted(options.stop)

    def start(self) -> TextState:
        return TextState(spelling=Spelling.before_output(self.request, self._tokenizer))

    def read(self, state: TextState, token: int) -> tuple[TextState, str]:
        """Decode one more token. Return the new state, and the text that is now safe to send."""
        options = self.request.options
        count = state.tokens + 1
        data = self._tokenizer.shown_bytes(token, options.skip_special_tokens)
        new, spelling = state.spelling.read(data)
        if token in self.ends:
            kept = options.include_stop_str_in_output and token not in self._silent_ends
            return TextState(count, finish_reason="stop"), state.held + (new if kept else "")
        if not self._stops and count < options.max_tokens:
            return TextState(count, spelling), new
        text = state.held + new
        if count > options.min_tokens and (end := self._stop_in(text, len(state.held))) >= 0:
            return TextState(count, finish_reason="stop"), text[:end]
        if count >= options.max_tokens:
            return TextState(count, finish_reason="length"), text
        certain = self._start_of_possible_stop(text)
        return TextState(count, spelling, text[certain:]), text[:certain]

    def _stop_in(self, text: str, held: int) -> int:
        """Return the index at which to cut `text` for a stop string, or -1 if it has none.

        A match must reach past the first `held` characters, which were searched before.
        """
        ends = []
        for stop in self._stops:
            if (start := text.find(stop, max(held - len(stop) + 1, 0))) >= 0:
                kept = self.request.options.include_stop_str_in_output
                ends.append(start + len(stop) if kept else start)
        return min(ends, default=-1)

    def _start_of_possible_stop(self, text: str) -> int:
        """Return the index of the longest suffix of `text` that is a prefix of a stop string.

        Returns `len(text)` if there is no such suffix.
        """
        stops = self._stops
        for start in range(len(text)):
            at = bisect_left(stops, text[start:])
            if at < len(stops) and stops[at].startswith(text[start:]):
                return start
        return len(text)
