"""What a step reads from, and writes to, the residual stream between two layers.

Layer 0 is the embedding, and layer n is what block n - 1 leaves, before the final LayerNorm.
"""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

EditKind = Literal["add", "set", "remove"]


class Edit(NamedTuple):
    """A change to some rows of the residual stream at one layer.

    For a state h and a vector v, "add" gives h + scale * v, and "set" gives scale * v. "remove"
    gives h - scale * (h . v) v, and its v has length 1.
    """

    layer: int
    kind: EditKind
    rows: NDArray[np.int64]
    """Distinct indices into the batch's tokens."""
    vectors: NDArray[np.float32]
    """[1, width] for the same vector at every row, or [rows, width]."""
    scale: float


class Read(NamedTuple):
    """Rows of the residual stream to return from one layer, after that layer's edits."""

    layer: int
    rows: NDArray[np.int64]


class Taps(NamedTuple):
    """All the edits and reads of one step."""

    edits: list[Edit]
    """The edits, in any order of layers. Those that meet at a row apply in this order."""
    reads: list[Read]
    """The reads, in any order of layers. Their states are returned in this order."""
    depth: int
    """The number of blocks to run. Below the model's number, output rows hold this layer."""
