"""Choices that are decoded independently of each other: greedy, sampled, `n` and `best_of`."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from serve_app.engine.decoding.detokenizer import Detokenizer
from serve_app.protocol.messages import Delivered, Output, TokenScore


class Choice:
    """One generated text of a request, with a buffer of the tokens not yet sent."""

    def __init__(
        self, detokenizer: Detokenizer, index: int, resumed: Delivered | None = None
    ) -> None:
        self.index = index
        self._detokenizer = detokenizer
        self.text_state = detokenizer.start()
        self.is_resumed = resumed is not None
        self.has_sent = False
        """Whether this engine has sent an output for the choice."""
        self.delivered = resumed.token_ids if resumed else ()
        """The tokens that another engine generated before the request was resumed here."""
        self.logprob = resumed.logprob if resumed else 0.0
        """The sum of the tokens' log-probabilities, if the request has them computed."""
        self.beam_score: float | None = None
        for token in self.delivered:
            self.text_state, _ = detokenizer.read(self.text_state, token)
        self.unsent: list[int] = []
        self._text = ""
        self._scores: list[TokenScore] = []
        self._logits: list[NDArray[np.float32]] = []

    def append(self, token: int) -> None:
        self.text_state, text = self._detokenizer.read(self.text_state, token)
        self.unsent.append(token)
        self._text += text

    def add_details(self, score: TokenScore | None, logits: NDArray[np.float32] | None) -> None:
        """Record the log-probability and logits of the token just appended. None is skipped."""
        if score:
            self.logprob += score.logprob
            if self._detokenizer.request.options.logprobs is not None:
                self._scores.append(score)
        if logits is not None:
            self._logits.append(logits)

    def end_empty(self) -> None:
        """Finish the choice with no tokens, for a request with `max_tokens=0`."""
        self.text_state = replace(self.text_state, finish_reason="length")

    def take_output(self) -> Output:
        """Return the unsent tokens as an output, and empty the buffer."""
        output = Output(
            request_id=self._detokenizer.request.id,
            index=self.index,
            token_ids=self.unsent,
            text=self._text,
            scores=self._scores,
            finish_reason=self.text_state.finish_reason,
            beam_score=self.beam_score,
        )
        self.unsent = []
        self._text = ""
        self._scores = []
        self.has_sent = True
        if output.finish_reason and self._logits:
            output.logits = np.stack(self._logits)
        return output


def unfinished_choices(detokenizer: Detokenizer) -> list[Choice]:
    """Return a `Choice` for each of the request's `n` or `best_of` samples that is unfinished.

    A request that is resumed from another replica may have finished some of them there.
    """
    request = detokenizer.request
    # With `best_of`, progress is indexed by final rank and not by branch, so every branch restarts.
    progress = {} if request.options.ranked else request.progress
    return [
        Choice(detokenizer, index, progress.get(index))
        for index in range(request.options.branches)
        if not (index in progress and progress[index].finished)
    ]


def best_choices(choices: list[Choice], count: int) -> list[Choice]:
    """Return the `count` choices with the highest mean log-probability, best first."""
    return sorted(choices, key=lambda choice: -choice.logprob / max(choice.text_state.tokens, 1))[
        :count
    ]
