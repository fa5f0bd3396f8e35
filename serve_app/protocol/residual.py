"""What a request reads from, and changes in, the residual stream, once it has been checked.

Positions count from the prompt's first token, after any soft prompt, and are never negative.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.model.residual import EditKind


class Change(NamedTuple):
    """One checked intervention. `Edit` gives the meaning of `kind` and `scale`."""

    layer: int
    kind: EditKind
    vectors: NDArray[np.float32]
    """[1, width] for the same vector at every position, or [positions, width]."""
    scale: float = 1.0
    positions: tuple[int, ...] | None = None
    """Distinct positions, of prompt tokens or new ones. None means all, with any soft prompt's."""
    name: str | None = None
    """The stored vector's name, or None for a vector that was given by value."""


class Reading(NamedTuple):
    """The hidden states that a request returns."""

    layers: tuple[int, ...]
    """The layers, in the order of the result."""
    positions: tuple[int, ...] = ()
    """The prompt positions, in the order of the result."""
    mean: bool = False
    """Whether to return the mean over `positions`, as one position."""
    new_tokens: bool = False
    """Whether to return the state that each new token was sampled from. Not with beams."""
    lens: int = 0
    """If not 0, return this many of each state's likeliest next tokens, and not the state."""


class LensTokens(NamedTuple):
    """The likeliest next tokens that the final LayerNorm and the head make of hidden states."""

    token_ids: NDArray[np.int64]
    """[layers, positions, alternatives], best first."""
    logprobs: NDArray[np.float32]
