"""Perplexity over many texts, with a confidence interval."""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

_BLOCK_TOKENS = 256
_FEWEST_BLOCKS = 5
_LARGEST_EXPONENT = math.floor(math.log(sys.float_info.max))


def perplexity(mean_logprob: float) -> float:
    """Return exp(-mean_logprob), capped so that it cannot overflow."""
    return math.exp(min(-mean_logprob, _LARGEST_EXPONENT))


class Estimate(NamedTuple):
    """A perplexity or a ratio of two, with a 95% interval if there is enough text."""

    value: float
    low: float | None
    high: float | None

    def __str__(self) -> str:
        interval = "" if self.low is None else f" ({self.low:.3f} to {self.high:.3f})"
        return f"{self.value:.3f}{interval}"

    def as_change(self) -> str:
        """Format a ratio of two perplexities as a change in percent."""
        if self.low is None or self.high is None:
            return f"{self.value - 1:+.2%}"
        return f"{self.value - 1:+.2%} ({self.low - 1:+.2%} to {self.high - 1:+.2%})"


class PerplexityMeter:
    """Estimates a perplexity from token log-probabilities that are added a text at a time.

    Given the differences between two models' log-probabilities, it estimates their perplexities'
    ratio. Neighbouring tokens are not independent, so the interval comes from the variance between
    blocks of up to 256 tokens of one text.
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
        students_t = 1.96 + 2.37 / freedom + 3.5 / freedom**2  # Within 0.1% of t's 97.5% point.
        margin = students_t * math.sqrt(squares * count / freedom) / self.tokens
        return Estimate(perplexity(mean), perplexity(mean + margin), perplexity(mean - margin))
