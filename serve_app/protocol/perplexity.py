"""Perplexity over many texts, with its uncertainty."""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

_BLOCK_TOKENS = 256
_FEWEST_BLOCKS = 5
_LARGEST_EXPONENT = math.floor(math.log(sys.float_info.max))


def perplexity(mean_logprob: float) -> float:
    return math.exp(min(-mean_logprob, _LARGEST_EXPONENT))


class Estimate(NamedTuple):
    value: float
    low: float | None
    high: float | None
    """The 95% interval. Too little text has none."""

    def __str__(self) -> str:
        interval = "" if self.low is None else f" ({self.low:.3f} to {self.high:.3f})"
        return f"{self.value:.3f}{interval}"

    def as_change(self) -> str:
        """For a ratio of two perplexities."""
        if self.low is None or self.high is None:
            return f"{self.value - 1:+.2%}"
        return f"{self.value - 1:+.2%} ({self.low - 1:+.2%} to {self.high - 1:+.2%})"


class PerplexityMeter:
    """Takes log-probabilities a text at a time. Given two models' differences, it gives a ratio.

    Neighbouring tokens are not independent, so the interval is from how much texts differ. A long
    text counts as several.
    """

    def __init__(self) -> None:
        self._blocks: list[tuple[float, int]] = []
        self.tokens = 0

    def add(self, logprobs: Sequence[float]) -> None:
        for start in range(0, len(logprobs), _BLOCK_TOKENS):
            block = logprobs[start : start + _BLOCK_TOKENS]
            self._blocks.append((math.fsum(block), len(block)))
        self.tokens += len(logprobs)

    def estimate(self) -> Estimate:
        mean = math.fsum(total for total, _ in self._blocks) / self.tokens
        if (count := len(self._blocks)) < _FEWEST_BLOCKS:
            return Estimate(perplexity(mean), None, None)
        squares = math.fsum((total - mean * tokens) ** 2 for total, tokens in self._blocks)
        freedom = count - 1
        students_t = 1.96 + 2.37 / freedom + 3.5 / freedom**2  # Within 0.1% of its 97.5% point.
        margin = students_t * math.sqrt(squares * count / freedom) / self.tokens
        return Estimate(perplexity(mean), perplexity(mean + margin), perplexity(mean - margin))
