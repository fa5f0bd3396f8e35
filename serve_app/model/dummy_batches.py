"""Synthetic batches, for memory profiling and for the kernel checks at start."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from serve_app.model.batch import Batch, HostBatch
from serve_app.model.config import BLOCK_SIZE, PADDING_BLOCK, blocks_for
from serve_app.model.residual import Edit, Read, Taps
from serve_app.model.taps import Tap


class Span(NamedTuple):
    """The shape of one synthetic request, which has `branches` sequences (choices or beams).

    Each sequence has `cached` tokens in the KV cache, and `new` tokens to compute in this step.
    """

    cached: int
    new: int
    window: int = 0
    bidirectional: int = 0
    branches: int = 1
    prefix: int = 0
    beams: bool = False
    """If true, the branches are beams, and each continues the history of the next branch."""


def fresh_spans(tokens: int, longest: int) -> list[Span]:
    """Divide `tokens` tokens into uncached prompts of at most `longest` tokens each."""
    return [Span(0, min(longest, tokens - done)) for done in range(0, tokens, longest)]


def tapped_batch(width: int) -> HostBatch:
    """Build a step of one block for two tokens, with each kind of edit and a read of each layer.

    The last edit overflows, in the first sequence.
    """
    vectors = np.random.default_rng(0).standard_normal((2, width), np.float32) * width**-0.5
    rows = np.arange(2)
    edits = [
        Edit(0, "set", rows, vectors[::-1], 30.0),
        Edit(1, "add", rows, vectors[:1], 20.0),
        Edit(1, "remove", rows, vectors, 0.5),
        Edit(1, "add", rows[:1], vectors[1:], 1e30),
    ]
    taps = Taps(edits, [Read(1, rows), Read(0, rows)], depth=1)
    return replace(dummy_batch([Span(0, 1)] * 2, sinks=0), taps=taps)


def try_tap(tap: Tap, batch: HostBatch, hidden: Tensor, update: Tensor) -> Tensor:
    """Return the result of a `tapped_batch` whose block adds `update`, with 1 in place of NaN."""
    stream = hidden.clone()
    tap(0, stream, None)
    tap(1, stream, update)
    return tap.result(stream, batch).nan_to_num(1)


def dummy_batch(spans: Sequence[Span], sinks: int) -> HostBatch:
    """Build a batch for `spans`, with shuffled KV blocks that are numbered from 1.

    Blocks that have left a sliding window are replaced by the padding block, as in a real batch.
    """
    groups = np.repeat(np.arange(len(spans)), [span.branches for span in spans])
    columns = np.array(spans, np.int64)[groups].T.copy()
    cached, new, windows, bidirectional, branches, prefixes, are_beams = columns
    lengths = cached + new
    firsts = np.arange(blocks_for(int(lengths.max()))) * BLOCK_SIZE
    oldest = np.where(windows > 0, cached - windows + 1, 0)[:, None]
    held = (firsts < lengths[:, None]) & ((firsts + BLOCK_SIZE > oldest) | (firsts < sinks))
    # A group shares its prefix's full blocks. Each sequence gets a copy of the last, partial block.
    sequences = np.arange(len(groups))
    leaders = np.searchsorted(groups, groups)
    borrowed = (firsts + BLOCK_SIZE <= prefixes[:, None]) & (sequences > leaders)[:, None]
    own = held & ~borrowed
    tables = np.full(held.shape, PADDING_BLOCK, np.int64)
    tables[own] = 1 + np.random.default_rng(0).permutation(int(own.sum()))
    tables = np.where(borrowed, tables[leaders], tables)
    forks = np.flatnonzero((sequences > leaders) & (prefixes % BLOCK_SIZE > 0))
    last = prefixes[forks] // BLOCK_SIZE
    beams = np.flatnonzero(are_beams)
    following = leaders + (sequences - leaders + 1) % branches

    owners = np.repeat(sequences, new)
    starts = np.concatenate([[0], np.cumsum(new)])
    positions = np.arange(starts[-1]) + (cached - starts[:-1])[owners]
    return Batch(
        tokens=np.zeros_like(positions),
        positions=positions,
        slots=tables[owners, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
        starts=starts,
        lengths=lengths,
        bidirectional=bidirectional,
        windows=windows,
        groups=groups,
        prefixes=prefixes,
        block_tables=tables,
        output_rows=np.arange(len(positions)),
        override_rows=np.zeros(0, np.int64),
        overrides=np.zeros((0, 0), np.float32),
        adapters=np.zeros(0, np.int64),
        copies=np.stack([tables[leaders[forks], last], tables[forks, last]], axis=1),
        beams=beams,
        beam_parents=np.searchsorted(beams, following[beams]),
    )
