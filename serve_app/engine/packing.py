"""Lays the scheduler's turns out as one packed batch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.engine.card import ModelCard
from serve_app.engine.job import Job, Turn
from serve_app.model.batch import Batch, HostBatch
from serve_app.model.config import BLOCK_SIZE, PADDING_BLOCK


@dataclass(frozen=True)
class PackedStep:
    """The batch's output rows are of three kinds, in the order of these fields."""

    batch: HostBatch
    sampled: int
    """For each chunk of a complete turn, its last token and its draft."""
    reported: list[tuple[Job, range]]
    """Prompt positions whose logits a job asked for."""
    probed: list[Job]
    """The last token of every other chunk, so that NaN is noticed before its KV is published."""


def pack(turns: list[Turn], card: ModelCard) -> PackedStep:
    tokens: list[int] = []
    starts = [0]
    sampled_rows: list[int] = []
    reported_rows: list[int] = []
    probed_rows: list[int] = []
    override_rows: list[int] = []
    overrides = [np.empty((0, card.config.width), np.float32)]
    reported, probed = [], []
    for turn in turns:
        job, complete = turn.job, turn.complete
        for chunk in turn.chunks:
            sequence, row = chunk.sequence, len(tokens)
            first, end = sequence.computed, sequence.computed + chunk.count
            tokens += sequence.tokens[first:end] + chunk.draft
            starts.append(len(tokens))
            if not complete:
                probed.append(job)
                probed_rows.append(len(tokens) - 1)
            elif job.request.options.max_tokens:
                sampled_rows += range(row + chunk.count - 1, len(tokens))
            wanted = range(job.unreported.start, min(job.unreported.stop, end))
            if wanted and sequence is job.sequences[0]:
                reported.append((job, wanted))
                reported_rows += range(row + wanted.start - first, row + wanted.stop - first)
            if first < job.offset:
                overrides.append(card.soft_prompts[str(job.request.options.soft_prompt)][first:end])
                override_rows += range(row, row + len(overrides[-1]))

    owners = [(turn.job, chunk.sequence) for turn in turns for chunk in turn.chunks]
    bounds, computed = _ints(starts), _ints(sequence.computed for _, sequence in owners)
    counts = np.diff(bounds)
    owner = np.repeat(np.arange(len(owners)), counts)
    positions = np.arange(len(tokens)) + (computed - bounds[:-1])[owner]
    tables = _block_tables([sequence.blocks for _, sequence in owners])
    batch = Batch(
        tokens=_ints(tokens),
        positions=positions,
        slots=tables[owner, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
        starts=bounds,
        lengths=computed + counts,
        bidirectional=_ints(job.bidirectional for job, _ in owners),
        windows=_ints(job.window for job, _ in owners),
        block_tables=tables,
        output_rows=_ints(sampled_rows + reported_rows + probed_rows),
        override_rows=_ints(override_rows),
        overrides=np.concatenate(overrides),
        copies=_ints(b for turn in turns for pair in turn.copies for b in pair).reshape(-1, 2),
    )
    return PackedStep(batch, len(sampled_rows), reported, probed)


def _block_tables(tables: list[list[int]]) -> NDArray[Any]:
    padded = np.full((len(tables), max(map(len, tables))), PADDING_BLOCK, np.int64)
    for row, table in zip(padded, tables, strict=True):
        row[: len(table)] = table
    return padded


def _ints(values: Iterable[int]) -> NDArray[Any]:
    return np.fromiter(values, np.int64)
