"""The sampler's results for one step, on the host. A "place" is an index into the sampled rows."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.protocol.messages import TokenScore

NO_TOKEN = -1
"""The token id reported for a row in which every token was ruled out."""


class DeadEndError(Exception):
    """Raised when every token is ruled out for every beam."""


class BeamCandidates(NamedTuple):
    """The best continuations of one request's beams, as parallel lists, best first."""

    first_place: int
    """The place of the request's first beam. Its other beams are in the next places."""
    scores: list[float]
    """Each candidate's summed log-probability after penalties, including its new token."""
    parents: list[int]
    """The index of the beam that each candidate extends."""
    tokens: list[int]
    logprobs: list[float]
    """Each new token's log-probability before penalties, if the request wants it."""


@dataclass
class Samples:
    """All that one step sampled."""

    tokens: list[int] = field(default_factory=list)
    """The token sampled at each place. Ignore the entries of beams, which are in `beams`."""
    not_finite: list[int] = field(default_factory=list)
    """The places whose logits had a NaN or an infinity."""
    scores: dict[int, TokenScore] = field(default_factory=dict)
    """Maps a place to its token's score, for the requests that need log-probabilities."""
    logits: dict[int, NDArray[np.float32]] = field(default_factory=dict)
    """Maps a place to its logits, for the requests that return them."""
    beams: list[BeamCandidates] = field(default_factory=list)
