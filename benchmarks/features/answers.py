"""What a contender returns for each input, and the check that two did the same work."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_TOLERANCE = 0.02
"""How far two float32 results may differ. Small Pythias' log-probabilities differ by 0.005."""


class Answer(NamedTuple):
    text: str = ""
    new_tokens: int = 0
    numbers: Sequence[float] = ()
    """Log-probabilities, probabilities or an embedding."""


def agreement(ours: list[Answer], theirs: list[Answer], *, sampled: bool) -> float:
    """Return the share of the answers that are the same. Sampled texts need only equal lengths."""

    def same(one: Answer, other: Answer) -> bool:
        return (
            (one.new_tokens, len(one.numbers)) == (other.new_tokens, len(other.numbers))
            and (sampled or one.text == other.text)
            and np.allclose(one.numbers, other.numbers, rtol=0, atol=_TOLERANCE)
        )

    return sum(map(same, ours, theirs)) / max(len(ours), len(theirs))
