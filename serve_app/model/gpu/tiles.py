"""The attention kernels' work lists, made on the host once a step.

A tile is a run of neighbouring queries and the keys that they read. There are three kinds:

- A *prefill* tile has many of one prompt's tokens.
- A *single* tile has one token.
- A *prefix* tile has the tokens of several beams or choices of a request, and only the keys of
  their common prompt, which is so read once. Their single tiles read the rest.

The last two leave partial results, which are then merged for each row.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from serve_app.model.batch import HostBatch
from serve_app.model.config import BLOCK_SIZE, MAX_POSITIONS
from serve_app.model.gpu.tuning import PREFIX_QUERIES, SINGLE_TOKENS

Ints = NDArray[np.int64]

# A tile's fields. One of zeros does nothing.
ROW = 0  # Its first row in the batch.
COUNT = 1  # Its number of rows.
POSITION = 2  # The first row's position.
FIRST = 3  # Its keys begin here, or where its window does.
END = 4
BIDIRECTIONAL = 5
WINDOW = 6
TABLE = 7  # Where its sequence's block table starts.
INDIRECT = 8  # From this position on, keys are found through `BeamOrigins`.
FIELDS = 9


class Tiles(NamedTuple):
    prefill: Ints
    prefix: Ints
    single: Ints
    merges: Ints
    """[tokens, 2]: each row's index in `single`, and how many tiles leave it partial results."""


class Plan(NamedTuple):
    """A step's tiles on the device."""

    prefill: Tensor
    decode: Tensor
    """The prefix tiles, which are the longest and so start first, and then the single ones."""
    prefix_tiles: int
    merges: Tensor
    tables: Tensor
    origins: Tensor | None


def cut_tiles(batch: HostBatch, prefill_queries: int, *, share_prefixes: bool) -> Tiles:
    """With 0 `prefill_queries`, every token gets a single tile."""
    is_prompt = (np.diff(batch.starts) > SINGLE_TOKENS) & (prefill_queries > 0)
    single, owners = _cut(batch, 1, ~is_prompt)
    prefill = prefix = single[:0]
    if is_prompt.any():
        # Late tiles see the most keys, so they start first.
        prefill = _cut(batch, prefill_queries, is_prompt)[0][::-1].copy()
    if share_prefixes and batch.prefixes.max() >= BLOCK_SIZE:
        prefix = _take_prefixes(single, batch.groups[owners], batch.prefixes[owners])
    merges = np.zeros((len(batch.tokens), 2), np.int64)
    merges[single[:, ROW], 0] = np.arange(len(single))
    merges[single[:, ROW], 1] = 1 + (single[:, FIRST] > 0)
    return Tiles(prefill, prefix, single, merges)


def _cut(batch: HostBatch, size: int, chosen: NDArray[np.bool_]) -> tuple[Ints, Ints]:
    """The chosen sequences' new tokens as tiles of at most `size` rows, and each one's sequence."""
    new = np.diff(batch.starts)
    pieces = -(-new // size) * chosen
    owners = np.repeat(np.arange(len(new)), pieces)
    skipped = (np.arange(len(owners)) - (np.cumsum(pieces) - pieces)[owners]) * size
    indirect = np.full(len(new), MAX_POSITIONS)
    indirect[batch.beams] = batch.prefixes[batch.beams]

    tiles = np.zeros((len(owners), FIELDS), np.int64)
    tiles[:, ROW] = rows = batch.starts[owners] + skipped
    tiles[:, COUNT] = counts = np.minimum(size, new[owners] - skipped)
    tiles[:, POSITION] = positions = batch.positions[rows]
    tiles[:, BIDIRECTIONAL] = both_ways = batch.bidirectional[owners]
    tiles[:, END] = np.maximum(positions + counts, np.minimum(both_ways, batch.lengths[owners]))
    tiles[:, WINDOW] = batch.windows[owners]
    tiles[:, TABLE] = owners * batch.block_tables.shape[1]
    tiles[:, INDIRECT] = indirect[owners]
    return tiles, owners


def _take_prefixes(single: Ints, groups: Ints, prefixes: Ints) -> Ints:
    """Make the prefix tiles, and move the start of their rows' single tiles past the prefix."""
    # Under a window, each row sees another part of the prompt.
    may_share = (prefixes >= BLOCK_SIZE) & (single[:, WINDOW] == 0)
    may_share &= single[:, POSITION] >= prefixes
    continues = np.zeros(len(single), bool)
    continues[1:] = (np.diff(groups) == 0) & (np.diff(single[:, ROW]) == 1)
    continues[1:] &= may_share[1:] & may_share[:-1]

    indices = np.arange(len(single))
    place_in_run = indices - np.maximum.accumulate(np.where(continues, 0, indices))
    starts = np.flatnonzero(place_in_run % PREFIX_QUERIES == 0)
    counts = np.diff(starts, append=len(single))
    single[:, FIRST] = prefixes * np.repeat(counts > 1, counts)

    starts, counts = starts[counts > 1], counts[counts > 1]
    tiles = single[starts]
    tiles[:, COUNT], tiles[:, FIRST], tiles[:, END] = counts, 0, prefixes[starts]
    return tiles
