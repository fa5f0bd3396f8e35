"""Builds the attention kernels' work lists on the host, once for each step.

A tile is a run of consecutive queries and the keys that they read. A *prefill* tile has many of one
prompt's tokens. The decode kernel's tiles are of three kinds:

- A *single* tile has one token.
- A *prefix* tile has the tokens of several beams or choices of a request, and only the keys of
  their common prompt, which is thus read only once. Those tokens' single tiles read the rest.
- A *sink* tile has one token under a sliding window, and only the keys of the attention sinks.

Any of those three is split along its keys if it has many, as in flash-decoding. Each split leaves a
partial result for each of its rows, and a row's partial results are then merged.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from serve_app.model.batch import HostBatch
from serve_app.model.config import BLOCK_SIZE, MAX_POSITIONS
from serve_app.model.gpu.tuning import MAX_SPLITS, SINGLE_TOKENS, AttentionTile, Tuning
from serve_app.model.plain.attention import SequenceView

Ints = NDArray[np.int64]

# The columns of a tile's row in a work list.
ROW = 0  # The tile's first row in the batch.
COUNT = 1  # The number of rows.
POSITION = 2  # The first row's position.
FIRST = 3  # The first key's position. Under a window, it comes after the sinks.
END = 4  # One past the last key's position.
BIDIRECTIONAL = 5
WINDOW = 6
TABLE = 7  # The offset of the sequence's block table.
INDIRECT = 8  # From this position on, keys are found through `BeamOrigins`.
PART = 9  # The index of the partial result that the tile writes for each row.
OF_SINKS = 10  # 1 in a sink tile, whose query is rotated for another position.
FIELDS = 11


class Tiles(NamedTuple):
    """The attention work of one step, on the host."""

    prompts: Ints
    """The indices of the sequences that take the prefill path, and so have no decode tiles."""
    prefill: Ints
    decode: Ints
    """The decode tiles, longest first, so that the GPU does not wait for a late, long tile."""
    merges: Ints
    """[tokens, 2]: where each row's partial results start, and how many it has."""
    shared: bool
    """Whether any decode tile is a prefix tile."""


class Plan(NamedTuple):
    """A step's tiles on the device, and how to launch the decode kernel on them."""

    prefill: Tensor
    views: list[SequenceView]
    """The prompts that go through torch's attention, where there is no prefill kernel."""
    decode: Tensor
    decode_count: Tensor
    tile: AttentionTile
    programs: int
    """The programs to launch for each attention head.

    They loop over the tiles, so any number works.
    """
    parts: int
    """The number of partial results to allocate."""
    merges: Tensor
    tables: Tensor
    origins: Tensor | None


class TileCutter(NamedTuple):
    """Cuts each step's attention into tiles, for one model on one GPU."""

    tuning: Tuning
    processors: int
    heads: int
    sinks: int

    def decode_tile(self, shared: bool) -> AttentionTile:
        return (shared and self.tuning.shared) or self.tuning.decode

    def spare_tiles(self, rows: int, shared: bool) -> int:
        """Return the most tiles that splitting long tiles can add to a step of this many rows."""
        programs = self.decode_tile(shared).programs * self.processors
        return min(programs // self.heads, rows * (MAX_SPLITS - 1))

    def cut(self, batch: HostBatch, *, prompts_apart: bool) -> Tiles:
        """Divide a batch's attention into tiles.

        With `prompts_apart`, prompts are left to the prefill path. Without it, as in a CUDA graph,
        each of a prompt's tokens gets its own tile in the decode kernel.
        """
        rows = owners = np.arange(len(batch.tokens))
        prompts = rows[:0]
        prefill = prefix = np.zeros((0, FIELDS), np.int64)
        if len(rows) > len(batch.lengths):
            new = np.diff(batch.starts)
            owners = np.arange(len(new)).repeat(new)
            if prompts_apart:
                prompts = np.flatnonzero(new > SINGLE_TOKENS)
                in_prompt = (new > SINGLE_TOKENS)[owners]
                prefill = self._prefill_tiles(batch, rows[in_prompt], owners[in_prompt])
                rows, owners = rows[~in_prompt], owners[~in_prompt]
        single = self._tiles(batch, rows, owners, 1)
        if self.tuning.shared and len(rows) > 1 and batch.prefixes.max() >= BLOCK_SIZE:
            most = self.tuning.shared.queries
            prefix = _take_prefixes(single, batch.groups[owners], batch.prefixes[owners], most)
        shared = len(prefix) > 0
        decode, merges = _cut_into_pieces(
            np.concatenate([prefix, self._sink_tiles(single), single]),
            singles=len(single),
            tokens=len(batch.tokens),
            spare=self.spare_tiles(len(rows), shared),
            step=self.decode_tile(shared).keys,
        )
        return Tiles(prompts, prefill, decode, merges, shared)

    def _tiles(self, batch: HostBatch, rows: Ints, owners: Ints, counts: Ints | int) -> Ints:
        """Make tiles of `counts` rows that start at `rows`. `owners` gives each tile's sequence."""
        tiles = np.zeros((len(rows), FIELDS), np.int64)
        tiles[:, ROW] = rows
        tiles[:, COUNT] = counts
        tiles[:, POSITION] = positions = batch.positions[rows]
        tiles[:, BIDIRECTIONAL] = both_ways = batch.bidirectional[owners]
        ends = np.maximum(positions + counts, np.minimum(both_ways, batch.lengths[owners]))
        tiles[:, END] = ends
        if batch.windows.any():
            tiles[:, WINDOW] = windows = batch.windows[owners]
            oldest = np.maximum(positions - windows + 1, np.minimum(ends, self.sinks))
            tiles[:, FIRST] = oldest * (windows > 0)
        tiles[:, TABLE] = owners * batch.block_tables.shape[1]
        tiles[:, INDIRECT] = MAX_POSITIONS
        if len(batch.beams):
            indirect = np.full(len(batch.lengths), MAX_POSITIONS)
            indirect[batch.beams] = batch.prefixes[batch.beams]
            tiles[:, INDIRECT] = indirect[owners]
        return tiles

    def _prefill_tiles(self, batch: HostBatch, rows: Ints, owners: Ints) -> Ints:
        if self.tuning.prefill is None:
            return np.zeros((0, FIELDS), np.int64)
        queries = self.tuning.prefill.queries
        is_first = (rows - batch.starts[owners]) % queries == 0
        # Late tiles see the most keys, so they start first.
        firsts, owners = rows[is_first][::-1], owners[is_first][::-1]
        counts = np.minimum(batch.starts[owners + 1] - firsts, queries)
        return self._tiles(batch, firsts, owners, counts)

    def _sink_tiles(self, single: Ints) -> Ints:
        tiles: Ints = single[single[:, WINDOW] > 0]
        tiles[:, FIRST] = 0
        tiles[:, END] = np.minimum(tiles[:, END], self.sinks)
        tiles[:, OF_SINKS] = 1
        return tiles


def _take_prefixes(single: Ints, groups: Ints, prefixes: Ints, most_rows: int) -> Ints:
    """Return tiles that read a shared prompt's keys once for up to `most_rows` beams or choices.

    `single` has each row's own tile, and is changed in place to start after the shared prompt.
    """
    # Under a window, each row attends to a different part of the prompt, so nothing is shared.
    may_share = (prefixes >= BLOCK_SIZE) & (single[:, WINDOW] == 0)
    may_share &= single[:, POSITION] >= prefixes
    indices = np.arange(len(single))
    # Two rows with a prefill tile between them are not consecutive, so cannot share a tile.
    skipped = single[:, ROW] - indices
    continues = np.zeros(len(single), bool)
    continues[1:] = (groups[1:] == groups[:-1]) & (skipped[1:] == skipped[:-1])
    continues[1:] &= may_share[1:] & may_share[:-1]

    place_in_run = indices - np.maximum.accumulate(indices * ~continues)
    is_first = place_in_run % most_rows == 0
    tile_of = is_first.cumsum() - 1
    counts = np.bincount(tile_of)
    tiles = single[is_first]
    tiles[:, COUNT] = counts
    tiles[:, END] = prefixes[is_first]
    single[:, FIRST] += prefixes * (counts > 1)[tile_of]
    shared: Ints = tiles[counts > 1]
    return shared


def _cut_into_pieces(
    tiles: Ints, *, singles: int, tokens: int, spare: int, step: int
) -> tuple[Ints, Ints]:
    """Split long decode tiles along their keys (split-KV). Return `Tiles.decode` and `.merges`.

    `tiles` has the prefix and sink tiles, followed by `singles` single tiles. No split has more
    than 1 / `spare` of all the keys, so at most `spare` tiles are added. A full split's length is a
    multiple of `step`, the keys in one iteration of the kernel. A tile with no keys is dropped.
    """
    lengths = tiles[:, END] - tiles[:, FIRST]
    longest = (int(lengths.sum()) // (spare * step) + 1) * step if spare else MAX_POSITIONS
    pieces = -(-lengths // longest)

    # A row has at most one prefix or sink tile, whose partial results come before its own.
    merges = np.zeros((tokens, 2), np.int64)
    parts, leading = merges[:, 1], len(tiles) - singles
    rows = tiles[leading:, ROW]
    if leading:
        counts = tiles[:leading, COUNT]
        covered = tiles[:leading, ROW].repeat(counts) + _ramps(counts)
        parts[covered] = pieces[:leading].repeat(counts)
        tiles[leading:, PART] = parts[rows]
    parts[rows] += pieces[leading:]
    merges[:, 0] = parts.cumsum() - parts

    if (pieces != 1).any():
        tiles, piece = tiles.repeat(pieces, axis=0), _ramps(pieces)
        tiles[:, PART] += piece
        tiles[:, FIRST] += piece * longest
        tiles[:, END] = np.minimum(tiles[:, END], tiles[:, FIRST] + longest)
    return tiles[np.argsort(tiles[:, FIRST] - tiles[:, END], kind="stable")], merges


def _ramps(counts: Ints) -> Ints:
    """Concatenate `range(count)` for each count: [2, 3] gives [0, 1, 0, 1, 2]."""
    ramps: Ints = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    return ramps
