"""What the sampler gives the host after a step. A place is a row of that step's logits."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.protocol.messages import TokenScore

NO_TOKEN = -1
"""What is picked from a row in which every token is ruled out."""


class DeadEndError(Exception):
    """No token may follow."""


class BeamCandidates(NamedTuple):
    """The best ways to go on from a request's beams, best first."""

    first_place: int
    """That of its first beam. The others follow."""
    scores: list[float]
    """The sums of the log-probabilities after penalties, with the new token's."""
    parents: list[int]
    tokens: list[int]
    logprobs: list[float]
    """Of the new tokens, under the model's own distribution, if the request asks for them."""


@dataclass
class Samples:
    tokens: list[int] = field(default_factory=list)
    """For every place. A beam's has no meaning."""
    not_finite: list[int] = field(default_factory=list)
    """The places whose logits had a NaN or an infinity."""
    scores: dict[int, TokenScore] = field(default_factory=dict)
    logits: dict[int, NDArray[np.float32]] = field(default_factory=dict)
    """With `scores`, only for the places that need them."""
    beams: list[BeamCandidates] = field(default_factory=list)
