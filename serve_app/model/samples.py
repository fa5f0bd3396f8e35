"""Made-up steps, for profiling and for the checks at start."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from serve_app.model.batch import Batch, HostBatch
from serve_app.model.config import BLOCK_SIZE, PADDING_BLOCK, blocks_for


class Span(NamedTuple):
    cached: int
    new: int
    window: int = 0
    bidirectional: int = 0


def fresh_spans(tokens: int, longest: int) -> list[Span]:
    return [Span(0, min(longest, tokens - done)) for done in range(0, tokens, longest)]


def sample_batch(spans: Sequence[Span], sinks: int) -> HostBatch:
    """Blocks are numbered from 1, out of order. Those behind a window are given up, as in use."""
    cached, new, windows, bidirectional = np.array(spans, np.int64).T.copy()
    lengths = cached + new
    firsts = np.arange(blocks_for(int(lengths.max()))) * BLOCK_SIZE
    oldest = np.where(windows > 0, cached - windows + 1, 0)[:, None]
    held = (firsts < lengths[:, None]) & ((firsts + BLOCK_SIZE > oldest) | (firsts < sinks))
    tables = np.full(held.shape, PADDING_BLOCK, np.int64)
    tables[held] = 1 + np.random.default_rng(0).permutation(int(held.sum()))
    owners = np.repeat(np.arange(len(spans)), new)
    positions = np.concatenate([np.arange(span.new) + span.cached for span in spans])
    return Batch(
        tokens=np.zeros_like(positions),
        positions=positions,
        slots=tables[owners, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
        starts=np.concatenate([[0], np.cumsum(new)]),
        lengths=lengths,
        bidirectional=bidirectional,
        windows=windows,
        block_tables=tables,
        output_rows=np.arange(len(positions)),
        override_rows=np.zeros(0, np.int64),
        overrides=np.zeros((0, 0), np.float32),
        adapters=np.zeros(0, np.int64),
        copies=np.zeros((0, 2), np.int64),
    )
