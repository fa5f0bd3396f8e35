"""One step: the scheduler's turns as a packed batch, and its output rows back as their results.

Only this module knows the order of those rows.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serve_app.engine.decoding.picks import Pick
from serve_app.engine.generation import Generation
from serve_app.engine.sampling.penalties import LogitRow
from serve_app.engine.sampling.sampler import Sampler, copy_rows
from serve_app.engine.sampling.transfer import upload
from serve_app.engine.scheduling.sequence import Sequence
from serve_app.engine.scheduling.turns import Chunk, Turn
from serve_app.model.adapters.weights import NO_ADAPTER
from serve_app.model.batch import Batch, HostBatch
from serve_app.model.config import BLOCK_SIZE, PADDING_BLOCK
from serve_app.model.executor import LOGIT_ROWS, Carried, Executor
from serve_app.protocol.card import ModelCard

T = TypeVar("T")


class Step:
    """`launch`, `sample` and `collect`, in that order. The first two do not wait for the device.

    The step before may be collected between the first two. So whatever shapes the logits, be it a
    penalty or a mask, sees every earlier token, while the device already runs this step's layers.
    """

    def __init__(self, turns: list[Turn], card: ModelCard) -> None:
        if card.settings.adapter_slots:  # Each adapter's rows then lie together.
            turns = sorted(turns, key=lambda turn: turn.generation.adapter_slot)
        self.turns = turns
        self._tokens: list[int] = []
        self._starts = [0]
        self._presumed: dict[int, Sequence] = {}
        # The output rows, in this order. A chunk that is not sampled is probed by its last row,
        # so that NaN is noticed before its KV is published.
        self._sampled: dict[int, LogitRow] = {}
        self._reported: dict[int, tuple[Generation, int]] = {}
        self._probed: dict[int, Generation] = {}
        self._override_rows: list[int] = []
        self._overrides = [np.empty((0, card.config.width), np.float32)]
        self.predictable = True
        """Whether each sequence will gain at most one token, and none will fork."""
        for turn in turns:
            for chunk, branch in zip(turn.chunks, turn.generation.decoder.branches(), strict=False):
                self._add(turn, chunk, branch, card)

    @property
    def tokens(self) -> int:
        return len(self._tokens)

    def launch(self, executor: Executor, earlier: "Step | None") -> None:
        carried = earlier._carry(self._presumed) if earlier and self._presumed else None
        self._hidden = executor.run(self._batch(), carried)

    def sample(self, executor: Executor, sampler: Sampler) -> None:
        sizes = [len(self._sampled), len(self._reported), len(self._probed)]
        to_sample, to_report, to_probe = self._hidden.split(sizes)
        slices = _logit_slices(executor, to_sample, self._sampled.values())
        self._drawn = [sampler.launch(logits, rows) for logits, rows in slices]
        if self._probed:
            self._finite = executor.download(to_probe.isfinite().all(1))
        self._broken: set[Generation] = set()
        for logits, places in _logit_slices(executor, to_report, self._reported.values()):
            self._broken |= _report(sampler, logits, places)

    def collect(self) -> Iterator[tuple[Turn, list[list[Pick]] | None]]:
        """Each turn with the picks of its chunks, or with None if its logits were not finite."""
        picks, broken = [pick for _, wait in self._drawn for pick in wait()], self._broken
        if not all(picks):
            rows = zip(self._sampled.values(), picks, strict=True)
            broken |= {row.generation for row, pick in rows if pick is None}
        if self._probed:
            probes = zip(self._probed.values(), self._finite().tolist(), strict=True)
            broken |= {generation for generation, finite in probes if not finite}
        end = 0
        for turn in self.turns:
            own: list[Any] = []
            for chunk in turn.chunks:
                start, end = end, end + (len(chunk.draft) + 1) * turn.sampled
                own.append(picks[start:end])
            yield turn, None if turn.generation in broken else own

    def _carry(self, presumed: dict[int, Sequence]) -> Carried:
        places = {row.sequence: place for place, row in enumerate(self._sampled.values())}
        drawn = torch.cat([tokens for tokens, _ in self._drawn])
        rows, sources = upload([list(presumed), [places[own] for own in presumed.values()]], drawn)
        return Carried(rows, drawn[sources])

    def _add(self, turn: Turn, chunk: Chunk, branch: int, card: ModelCard) -> None:
        generation, sequence = turn.generation, chunk.sequence
        first, end = sequence.computed, chunk.end
        shift = len(self._tokens) - first  # From a position to its row.
        self._tokens += sequence.tokens[first:end] + chunk.draft
        self._starts.append(len(self._tokens))
        if sequence.presumed:
            self._presumed[shift + end - 1] = sequence
        if turn.sampled:
            self._sampled[shift + end - 1] = LogitRow(generation, branch, sequence, [])
            if chunk.draft or generation.options.num_beams > 1:
                self.predictable = False
                for accepted in range(1, len(chunk.draft) + 1):
                    row = LogitRow(generation, branch, sequence, chunk.draft[:accepted])
                    self._sampled[shift + end - 1 + accepted] = row
        elif not turn.complete:
            self._probed[shift + end - 1] = generation
        if generation.unreported and sequence is generation.sequences[0]:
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
        counts = bounds[1:] - bounds[:-1]
        owner = np.repeat(np.arange(len(owners)), counts)
        positions = np.arange(len(self._tokens)) + (computed - bounds[:-1])[owner]
        tables = _block_tables([sequence.blocks for _, sequence in owners])
        copies = (block for turn in self.turns for pair in turn.copies for block in pair)
        adapted = self.turns[-1].generation.adapter_slot != NO_ADAPTER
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
            adapters=_ints(g.adapter_slot for g, _ in owners)[owner] if adapted else _ints(()),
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


def _report(
    sampler: Sampler, logits: Tensor, places: list[tuple[Generation, int]]
) -> set[Generation]:
    """Hand prompt positions their scores. Returns those whose logits were not finite."""
    targets = [generation.next_token(position) for generation, position in places]
    scores = sampler.score(logits, targets, [g.options.logprobs or 0 for g, _ in places])
    kept = copy_rows(logits, [generation.request.return_logits for generation, _ in places])
    return {
        generation
        for (generation, position), score, row in zip(places, scores, kept, strict=True)
        if not generation.report(position, score, row)
    }


def _block_tables(tables: list[list[int]]) -> NDArray[Any]:
    lengths = _ints(map(len, tables))
    padded = np.full((len(tables), lengths.max()), PADDING_BLOCK, np.int64)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = _ints(chain.from_iterable(tables))
    return padded


def _ints(values: Iterable[int]) -> NDArray[Any]:
    return np.fromiter(values, np.int64)
