"""Collects what a request wants from its prompt's final hidden states, during chunked prefill."""

import numpy as np
from numpy.typing import NDArray

from serve_app.protocol.heads import PoolingMode, pooling_weights
from serve_app.protocol.messages import Request, TokenScore

CACHED_ALTERNATIVES = 5
"""The most alternatives that the prefix cache keeps with a token's score."""


class _PromptReader:
    """Tracks the prompt positions whose hidden states are still needed."""

    unread = range(0)
    """The positions whose hidden states have not been scheduled yet."""

    def take_until(self, end: int) -> range:
        """Remove and return the unread positions below `end`, for the step that computes them."""
        count = max(end - self.unread.start, 0)
        taken = self.unread[:count]
        self.unread = self.unread[count:]
        return taken


class PromptPooling(_PromptReader):
    """The weighted sum of a prompt's final hidden states, for an embedding or a classifier."""

    def __init__(self, request: Request, mode: PoolingMode, width: int) -> None:
        first, self._weights = pooling_weights(mode, len(request.prompt))
        self._start = request.soft_tokens + first
        self.unread = range(self._start, self._start + len(self._weights))
        self.total = np.zeros(width)
        """The sum so far. It is float64, so that chunking does not change the float32 result."""

    def weights(self, positions: range) -> NDArray[np.float64]:
        return self._weights[positions.start - self._start : positions.stop - self._start]


class PromptScores(_PromptReader):
    """Collects the log-probabilities and logits of a prompt's tokens, if the request wants them.

    The hidden state at one position gives the score of the token at the next.
    """

    def __init__(self, request: Request, vocab_size: int) -> None:
        self._request = request
        offset = request.soft_tokens
        self._end = end = offset + len(request.prompt)
        self.alternatives = request.options.logprobs or 0
        self.first = end
        """The position of the first token to score."""
        self.by_position: list[TokenScore | None] = []
        """Each token's score, or None if it is not known. Empty if the request scores nothing."""
        self.answers: list[TokenScore] = []
        self.logits: NDArray[np.float32] | None = None
        if request.score_from is not None:
            self.first = offset + request.score_from
            self.by_position = [None] * end
            self.unread = range(self.first - 1, end if request.answers else end - 1)
        if request.return_logits:
            self.logits = np.empty((len(request.prompt), vocab_size), np.float32)
            self.unread = range(offset, end)

    @property
    def may_be_cached(self) -> bool:
        """Whether the prefix cache can hold all that the request wants of its unread positions."""
        return self.logits is None and self.alternatives <= CACHED_ALTERNATIVES

    def target(self, position: int) -> int:
        """Return the token to score at `position`, which is the prompt's next token.

        The last position has no next token, so its own token is returned, and `add` discards that
        score.
        """
        prompt = self._request.prompt
        return prompt[min(position - self._request.soft_tokens + 1, len(prompt) - 1)]

    def answers_at(self, position: int) -> tuple[int, ...]:
        """Return the request's `answers` if `position` is the prompt's last, and else nothing."""
        return self._request.answers if position == self._end - 1 else ()

    def add(self, position: int, score: TokenScore, logits: NDArray[np.float32] | None) -> None:
        """Record what the hidden state at `position` gave."""
        if self.first <= position + 1 < self._end:
            self.by_position[position + 1] = score
        if self.logits is not None:
            self.logits[position - self._request.soft_tokens] = logits

    def take_cached(self, start: int, cached: list[TokenScore | None]) -> None:
        """Take the scores of the next unread positions from the prefix cache, up to the first gap.

        `cached` holds the scores of the tokens from position `start` on.
        """
        if not (self.unread and self.may_be_cached):
            return
        count = self.alternatives
        position = self.unread.start + 1
        for score in cached[position - start : self._end - start]:
            if score is None or len(score.top) < count:
                break
            self.by_position[position] = score.with_top(count)
            position += 1
        self.take_until(position - 1)

    def result(self) -> list[TokenScore]:
        """Return the scores of the prompt's tokens from `score_from` on, and of the answers."""
        return [*filter(None, self.by_position), *self.answers]
