"""What a decoder is given after a step, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.protocol.messages import TokenScore

NO_TOKEN = -1
"""What is picked from a row in which every token is ruled out."""


class DeadEndError(Exception):
    """No token may follow."""


class Candidate(NamedTuple):
    score: TokenScore
    merit: float
    """The log-probability after penalties."""


@dataclass(slots=True)
class Pick:
    """What a row of logits came to."""

    score: TokenScore
    """Its log-probability is filled in only if the request needs it."""
    logits: NDArray[np.float32] | None = None
    candidates: Sequence[Candidate] = ()
    """For beam search, best first."""


@dataclass(slots=True)
class Growth:
    """A sequence after a complete turn: one from before it, by position, with more tokens."""

    parent: int
    tokens: list[int]
    ended: bool = False
