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
    rows = owners = np.arange(len(batch.tokens))
    prefill = prefix = np.zeros((0, FIELDS), np.int64)
    if len(rows) > len(batch.lengths):
        new = np.diff(batch.starts)
        owners = np.arange(len(new)).repeat(new)
        if prefill_queries:
            in_prompt = (new > SINGLE_TOKENS)[owners]
            # Late tiles see the most keys, so they start first.
            firsts = rows[in_prompt & ((rows - batch.starts[owners]) % prefill_queries == 0)][::-1]
            counts = np.minimum(batch.starts[owners[firsts] + 1] - firsts, prefill_queries)
            prefill = _tiles(batch, firsts, owners[firsts], counts)
            rows = rows[~in_prompt]
            owners = owners[~in_prompt]
    single = _tiles(batch, rows, owners, 1)
    merges = np.zeros((len(batch.tokens), 2), np.int64)
    merges[rows, 0] = np.arange(len(rows))
    merges[rows, 1] = 1
    if share_prefixes and len(rows) > 1 and batch.prefixes.max() >= BLOCK_SIZE:
        prefix = _take_prefixes(single, batch.groups[owners], batch.prefixes[owners])
        merges[rows, 1] = 1 + (single[:, FIRST] > 0)
    return Tiles(prefill, prefix, single, merges)


def _tiles(batch: HostBatch, rows: Ints, owners: Ints, counts: Ints | int) -> Ints:
    """Tiles that start at these rows, which are of these sequences."""
    tiles = np.zeros((len(rows), FIELDS), np.int64)
    tiles[:, ROW] = rows
    tiles[:, COUNT] = counts
    tiles[:, POSITION] = positions = batch.positions[rows]
    tiles[:, BIDIRECTIONAL] = both_ways = batch.bidirectional[owners]
    tiles[:, END] = np.maximum(positions + counts, np.minimum(both_ways, batch.lengths[owners]))
    tiles[:, WINDOW] = batch.windows[owners]
    tiles[:, TABLE] = owners * batch.block_tables.shape[1]
    tiles[:, INDIRECT] = MAX_POSITIONS
    if len(batch.beams):
        indirect = np.full(len(batch.lengths), MAX_POSITIONS)
        indirect[batch.beams] = batch.prefixes[batch.beams]
        tiles[:, INDIRECT] = indirect[owners]
    return tiles


def _take_prefixes(single: Ints, groups: Ints, prefixes: Ints) -> Ints:
    """Make the prefix tiles, and move the start of their rows' single tiles past the prefix."""
    # Under a window, each row sees another part of the prompt.
    may_share = (prefixes >= BLOCK_SIZE) & (single[:, WINDOW] == 0)
    may_share &= single[:, POSITION] >= prefixes
    indices = np.arange(len(single))
    # Rows that a prefill tile lies between are no neighbours.
    skipped = single[:, ROW] - indices
    continues = np.zeros(len(single), bool)
    continues[1:] = (groups[1:] == groups[:-1]) & (skipped[1:] == skipped[:-1])
    continues[1:] &= may_share[1:] & may_share[:-1]

    place_in_run = indices - np.maximum.accumulate(indices * ~continues)
    is_first = place_in_run % PREFIX_QUERIES == 0
    tile_of = is_first.cumsum() - 1
    counts = np.bincount(tile_of)
    tiles = single[is_first]
    tiles[:, COUNT] = counts
    tiles[:, END] = prefixes[is_first]
    single[:, FIRST] = prefixes * (counts > 1)[tile_of]
    shared: Ints = tiles[counts > 1]
    return shared
