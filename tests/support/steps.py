"""Builds batches for the attention kernels, from block tables that a test lays out."""

import numpy as np

from serve_app.model.batch import Batch
from serve_app.model.config import BLOCK_SIZE, blocks_for


def step(spans, tables, windows, bidirectional, sinks):
    """Return a batch in which each sequence has the new positions `range(*span)`.

    Blocks that no query attends to are replaced by the padding block.
    """
    positions = [np.arange(*span) for span in spans]
    slots = [
        t[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE
        for t, p in zip(tables, positions, strict=True)
    ]
    tables = tables.copy()
    for table, (first, last), window in zip(tables, spans, windows, strict=True):
        table[blocks_for(last) :] = 0
        if window:
            table[blocks_for(sinks) : max(0, first - window + 1) // BLOCK_SIZE] = 0
    nothing = np.zeros(0, np.int64)
    return Batch(
        tokens=np.concatenate(positions),
        positions=np.concatenate(positions),
        slots=np.concatenate(slots),
        starts=np.cumsum([0, *map(len, positions)]),
        lengths=np.array([last for _, last in spans]),
        bidirectional=np.array(bidirectional),
        windows=np.array(windows),
        block_tables=tables,
        output_rows=np.arange(sum(map(len, positions))),
        override_rows=nothing,
        overrides=nothing,
        adapters=np.zeros(0, np.int64),
        copies=nothing,
        groups=np.arange(len(spans)),
        prefixes=np.zeros(len(spans), np.int64),
        beams=nothing,
        beam_parents=nothing,
    )
