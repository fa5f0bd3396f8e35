"""Outputs that each go their own way: greedy, sampled, `n` and `best_of`."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from serve_app.engine.decoding.text import TextReader
from serve_app.protocol.messages import Delivered, Event, TokenScore


class Choice:
    """One output, and the part of it that has not been sent."""

    def __init__(self, reader: TextReader, index: int, resumed: Delivered | None = None) -> None:
        self.index, self._reader = index, reader
        self.state = reader.start()
        self.begun = resumed is not None
        """Whether the caller has had an event of it."""
        self.delivered = resumed.token_ids if resumed else ()
        """What it had generated before this engine got the request."""
        self.logprob = resumed.logprob if resumed else 0.0
        self.beam_score: float | None = None
        for token in self.delivered:
            self.state, _ = reader.read(self.state, token)
        self.unsent: list[int] = []
        self._text = ""
        self._scores: list[TokenScore] = []
        self._logits: list[NDArray[np.float32]] = []

    def append(self, token: int) -> None:
        self.state, text = self._reader.read(self.state, token)
        self.unsent.append(token)
        self._text += text

    def add_details(self, score: TokenScore | None, logits: NDArray[np.float32] | None) -> None:
        """For the token just appended, if the request needs them."""
        if score:
            self.logprob += score.logprob
            if self._reader.request.options.logprobs is not None:
                self._scores.append(score)
        if logits is not None:
            self._logits.append(logits)

    def end_empty(self) -> None:
        """For a request that wants no new tokens."""
        self.state = replace(self.state, finish_reason="length")

    def take_event(self) -> Event:
        event = Event(
            request_id=self._reader.request.id,
            index=self.index,
            token_ids=self.unsent,
            text=self._text,
            scores=self._scores,
            finish_reason=self.state.finish_reason,
            beam_score=self.beam_score,
        )
        self.unsent, self._text, self._scores, self.begun = [], "", [], True
        if event.finish_reason and self._logits:
            event.logits = np.stack(self._logits)
        return event


def unfinished_choices(reader: TextReader) -> list[Choice]:
    request = reader.request
    # Progress is kept by rank, not by branch, when the best are chosen at the end.
    progress = {} if request.options.ranked else request.progress
    return [
        Choice(reader, index, progress.get(index))
        for index in range(request.options.branches)
        if not (index in progress and progress[index].finished)
    ]


def best_choices(choices: list[Choice], count: int) -> list[Choice]:
    """Those with the highest mean log-probability."""
    return sorted(choices, key=lambda choice: -choice.logprob / max(choice.state.tokens, 1))[:count]
