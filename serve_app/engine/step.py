"""One step: the scheduler's turns as a packed batch, and its output rows back as their results.

Only this module knows the order of those rows.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from serve_app.engine.decoding.picks import Pick
from serve_app.engine.generation import Generation
from serve_app.engine.sampling.penalties import LogitRow
from serve_app.engine.sampling.sampler import Sampler, copy_rows, score_tokens
from serve_app.engine.scheduling.turns import Chunk, Turn
from serve_app.model.batch import Batch, HostBatch
from serve_app.model.config import BLOCK_SIZE, PADDING_BLOCK
from serve_app.model.executor import LOGIT_ROWS, Executor
from serve_app.protocol.card import ModelCard

T = TypeVar("T")


class Step:
    def __init__(self, turns: list[Turn], card: ModelCard) -> None:
        self.turns = turns
        self._tokens: list[int] = []
        self._starts = [0]
        # The output rows, in this order. A chunk that is not sampled is probed by its last row,
        # so that NaN is noticed before its KV is published.
        self._sampled: dict[int, LogitRow] = {}
        self._reported: dict[int, tuple[Generation, int]] = {}
        self._probed: dict[int, Generation] = {}
        self._override_rows: list[int] = []
        self._overrides = [np.empty((0, card.config.width), np.float32)]
        for turn in turns:
            for chunk, branch in zip(turn.chunks, turn.generation.decoder.branches(), strict=False):
                self._add(turn, chunk, branch, card)

    def run(self, executor: Executor, sampler: Sampler) -> list[list[list[Pick]] | None]:
        """For each turn, the picks of each chunk, or None if its logits were not finite."""
        sizes = [len(self._sampled), len(self._reported), len(self._probed)]
        to_sample, to_report, to_probe = executor.run(self._batch()).split(sizes)
        picks = [
            pick
            for logits, rows in _logit_slices(executor, to_sample, self._sampled.values())
            for pick in sampler.pick(logits, rows)
        ]
        broken = {
            row.generation
            for row, pick in zip(self._sampled.values(), picks, strict=True)
            if not pick.finite
        }
        for logits, places in _logit_slices(executor, to_report, self._reported.values()):
            broken |= _report(logits, places)
        if self._probed:
            finite = to_probe.isfinite().all(1).tolist()
            broken |= {g for g, fine in zip(self._probed.values(), finite, strict=True) if not fine}
        remaining = iter(picks)
        own = [
            [
                list(islice(remaining, len(chunk.draft) + 1 if turn.sampled else 0))
                for chunk in turn.chunks
            ]
            for turn in self.turns
        ]
        return [None if t.generation in broken else p for t, p in zip(self.turns, own, strict=True)]

    def _add(self, turn: Turn, chunk: Chunk, branch: int, card: ModelCard) -> None:
        generation, sequence = turn.generation, chunk.sequence
        first, end = sequence.computed, sequence.computed + chunk.count
        shift = len(self._tokens) - first  # From a position to its row.
        self._tokens += sequence.tokens[first:end] + chunk.draft
        self._starts.append(len(self._tokens))
        if turn.sampled:
            for accepted in range(len(chunk.draft) + 1):
                row = LogitRow(generation, branch, sequence, chunk.draft[:accepted])
                self._sampled[shift + end - 1 + accepted] = row
        elif not turn.complete:
            self._probed[shift + end - 1] = generation
        if sequence is generation.sequences[0]:
            for position in range(
                generation.unreported.start, min(generation.unreported.stop, end)
            ):
                self._reported[shift + position] = (generation, position)
        if first < generation.offset:
            embeddings = card.soft_prompts[str(generation.options.soft_prompt)][first:end]
            self._overrides.append(embeddings)
            self._override_rows += range(shift + first, shift + first + len(embeddings))

    def _batch(self) -> HostBatch:
        owners = [(turn.generation, chunk.sequence) for turn in self.turns for chunk in turn.chunks]
        bounds, computed = _ints(self._starts), _ints(sequence.computed for _, sequence in owners)
        counts = np.diff(bounds)
        owner = np.repeat(np.arange(len(owners)), counts)
        positions = np.arange(len(self._tokens)) + (computed - bounds[:-1])[owner]
        tables = _block_tables([sequence.blocks for _, sequence in owners])
        copies = (block for turn in self.turns for pair in turn.copies for block in pair)
        return Batch(
            tokens=_ints(self._tokens),
            positions=positions,
            slots=tables[owner, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
            starts=bounds,
            lengths=computed + counts,
            bidirectional=_ints(generation.bidirectional for generation, _ in owners),
            windows=_ints(generation.window for generation, _ in owners),
            block_tables=tables,
            output_rows=_ints([*self._sampled, *self._reported, *self._probed]),
            override_rows=_ints(self._override_rows),
            overrides=np.concatenate(self._overrides),
            copies=_ints(copies).reshape(-1, 2),
        )


def _logit_slices(
    executor: Executor, hidden: Tensor, rows: Iterable[T]
) -> Iterator[tuple[Tensor, list[T]]]:
    remaining = iter(rows)
    for start in range(0, len(hidden), LOGIT_ROWS):
        yield (
            executor.logits(hidden[start : start + LOGIT_ROWS]),
            list(islice(remaining, LOGIT_ROWS)),
        )


def _report(logits: Tensor, places: list[tuple[Generation, int]]) -> set[Generation]:
    """Hand prompt positions their scores. Returns those whose logits were not finite."""
    targets = [generation.next_token(position) for generation, position in places]
    scores = score_tokens(logits, targets, [g.options.logprobs or 0 for g, _ in places])
    kept = copy_rows(logits, [generation.request.return_logits for generation, _ in places])
    return {
        generation
        for (generation, position), score, row in zip(places, scores, kept, strict=True)
        if not generation.report(position, score, row)
    }


def _block_tables(tables: list[list[int]]) -> NDArray[Any]:
    padded = np.full((len(tables), max(map(len, tables))), PADDING_BLOCK, np.int64)
    for row, table in zip(padded, tables, strict=True):
        row[: len(table)] = table
    return padded


def _ints(values: Iterable[int]) -> NDArray[Any]:
    return np.fromiter(values, np.int64)
