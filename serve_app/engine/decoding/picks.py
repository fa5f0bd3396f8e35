"""What a decoder is given after a step, and what it answers."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.protocol.messages import TokenScore


class Candidate(NamedTuple):
    score: TokenScore
    """Its log-probability is filled in only if the request needs it."""
    merit: float
    """For beam search: the log-probability after penalties."""


class Pick(NamedTuple):
    """What a row of logits came to. Outside beam search, only the first candidate counts."""

    candidates: list[Candidate]
    finite: bool
    logits: NDArray[np.float32] | None


class Growth(NamedTuple):
    """A sequence after a complete turn: one from before it, by position, with more tokens."""

    parent: int
    tokens: list[int]
    ended: bool = False
