"""The attention kernels' work list: runs of neighbouring queries, each from one sequence."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from serve_app.model.batch import HostBatch

FIELDS = 7
"""A tile is: its first row, its number of rows, the first row's position, the end of the keys that
it sees, its sequence's bidirectional length and window, and where its block table starts."""


class Plan(NamedTuple):
    singles: Tensor
    """[tiles, FIELDS] of one query each, for the decode kernel."""
    groups: Tensor
    """[tiles, FIELDS], for the prefill kernel."""
    tables: Tensor
    """The block tables, end to end."""


def cut_tiles(batch: HostBatch, size: int, chosen: NDArray[np.bool_] | bool) -> NDArray[np.int64]:
    """The new tokens of the chosen sequences, in order, as tiles of at most `size` rows."""
    new = np.diff(batch.starts)
    pieces = -(-new // size) * chosen
    owner = np.repeat(np.arange(len(new)), pieces)
    skipped = (np.arange(len(owner)) - (np.cumsum(pieces) - pieces)[owner]) * size
    row = batch.starts[owner] + skipped
    count = np.minimum(size, new[owner] - skipped)
    position, both_ways = batch.positions[row], batch.bidirectional[owner]
    end = np.maximum(position + count, np.minimum(both_ways, batch.lengths[owner]))
    table = owner * batch.block_tables.shape[1]
    return np.stack([row, count, position, end, both_ways, batch.windows[owner], table], axis=1)


def idle_tiles(first_row: int, end_row: int) -> NDArray[np.int64]:
    """Tiles for rows of padding, which see no keys and so come out as zeros."""
    tiles = np.zeros((end_row - first_row, FIELDS), np.int64)
    tiles[:, 0], tiles[:, 1] = np.arange(first_row, end_row), 1
    return tiles
