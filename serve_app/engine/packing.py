"""Packs a schedule into the model's `Batch`, and records the request of each output row."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.engine.request_state import RequestState
from serve_app.engine.sampling.rows import LogitRows
from serve_app.engine.scheduling.scheduler import Schedule, ScheduledTokens
from serve_app.engine.scheduling.sequences import Rows, Sequence, SequenceTable
from serve_app.engine.taps import StepTaps
from serve_app.model.adapters.weights import NO_ADAPTER
from serve_app.model.batch import Batch, HostBatch
from serve_app.model.config import BLOCK_SIZE, blocks_for
from serve_app.model.residual import Taps
from serve_app.protocol.model_info import ModelInfo

Ints = NDArray[np.int64]


class PackedStep:
    """A schedule as a `Batch`, with a record of which request each output row belongs to.

    The output rows come in four groups, in this order: sampled (for a next token), scored (for a
    prompt's log-probabilities), pooled (for an embedding) and probed. A probed row is the last of a
    prefill chunk that is not sampled. It is checked for NaN before the chunk's KV goes into the
    prefix cache. The states that `taps` reads follow those rows.

    The arrays are first built as if every sequence decoded one token, which takes a few numpy
    operations at any batch size. Prefills and drafts then change them.
    """

    def __init__(
        self, schedule: Schedule, table: SequenceTable, info: ModelInfo, before: "PackedStep | None"
    ) -> None:
        self._table = table
        self._info = info
        rows, self._is_decode = _ordered_rows(schedule, table, info)
        # Copy from the table, whose rows may be given to other sequences while this step runs.
        self._rows = rows
        self._sequences = table.sequences[rows]
        self._constants = table.constants_of(rows)
        self._computed = table.computed[rows]
        self._ends = self._computed + 1
        self._lengths = self._ends
        """Each sequence's length after this step, with its draft. `_ends` leaves the draft out."""
        self._starts = np.arange(len(rows) + 1)
        self._tokens = np.zeros(len(rows), np.int64)
        self._token_owners = self._sample_owners = self._sample_rows = self._starts[:-1]
        self._generated = self._ends - self._constants.prompt_end
        self._drafts: dict[int, list[int]] = {}
        self.scored: list[tuple[RequestState, int]] = []
        """The request and the prompt position of each scored row."""
        self.pooled: list[tuple[RequestState, NDArray[np.float64]]] = []
        """Each pooling request, with the weights of its rows in this step."""
        self.probed: list[RequestState] = []
        """The request of each probed row."""
        self._scored_rows: list[int] = []
        self._pooled_rows: list[int] = []
        self._probed_rows: list[int] = []
        self._override_rows: list[int] = []
        self._overrides = [np.zeros((0, info.config.width), np.float32)]
        if schedule.prefills or schedule.drafts:
            self._add_prefills_and_drafts(schedule)

        self._sampled_rows = rows[self._sample_owners]
        sequences = self._sequences[self._sample_owners].tolist()
        params = table.sampling.take(self._sampled_rows)
        self.sampled = LogitRows(sequences, params, self._generated, self._drafts)
        self.sources = self._find_sources(before)
        """Each input token's row in the previous step's samples, or -1 if the host has it.

        None means that the previous step's samples are exactly this step's tokens, in order.
        """
        self.taps: StepTaps | None = None
        """The step's reads and edits of the residual stream, if any request has some."""
        self.batch = self._batch(schedule)

    def filled_blocks(self) -> list[tuple[Sequence, int]]:
        """Return (sequence, end position) for each sequence with KV blocks to cache or free.

        A sequence is listed if it may have filled a block, or moved its sliding window past a
        block.
        """
        changed = (self._ends % BLOCK_SIZE == 0) | (self._constants.window > 0)
        (indices,) = (changed | ~self._is_decode).nonzero()
        return list(zip(self._sequences[indices], self._ends[indices].tolist(), strict=True))

    def _add_prefills_and_drafts(self, schedule: Schedule) -> None:
        index_of = {sequence: index for index, sequence in enumerate(self._sequences.tolist())}
        chunks = [(own, chunk) for own in schedule.prefills for chunk in own.chunks]
        drafted = np.zeros_like(self._ends)
        is_sampled = self._is_decode.copy()
        for prefill, chunk in chunks:
            self._ends[index_of[chunk.sequence]] = chunk.end
            is_sampled[index_of[chunk.sequence]] = prefill.sampled
        for sequence, draft in schedule.drafts.items():
            drafted[index_of[sequence]] = len(draft)
        self._lengths = self._ends + drafted
        indices = self._starts[:-1]
        counts = self._lengths - self._computed
        self._starts = np.concatenate([[0], counts.cumsum()])
        self._token_owners = indices.repeat(counts)
        self._tokens = np.zeros(self._starts[-1], np.int64)
        for prefill, chunk in chunks:
            first_row = int(self._starts[index_of[chunk.sequence]])
            self._add_chunk(chunk, first_row, sampled=prefill.sampled)

        # A sampled sequence has one output row for its last token, and one for each draft token.
        samples = np.where(is_sampled, 1 + drafted, 0)
        self._sample_owners = owners = indices.repeat(samples)
        first_places = samples.cumsum() - samples
        accepted = np.arange(len(owners)) - first_places[owners]
        self._sample_rows = (self._starts[1:] - 1 - drafted)[owners] + accepted
        self._generated = (self._ends - self._constants.prompt_end)[owners] + accepted
        for sequence, draft in schedule.drafts.items():
            end = self._starts[index_of[sequence] + 1]
            place = first_places[index_of[sequence]]
            self._tokens[end - len(draft) : end] = draft
            self._drafts |= {int(place) + n: draft[:n] for n in range(1, len(draft) + 1)}

    def _add_chunk(self, chunk: ScheduledTokens, first_row: int, *, sampled: bool) -> None:
        """Write a prefill chunk's tokens into the batch, from row `first_row`.

        Also record which of its rows are probed, scored or pooled, or take a soft prompt's
        embeddings.
        """
        sequence, start, end = chunk
        state = sequence.state
        shift = first_row - start  # Added to a position, this gives its row.
        self._tokens[shift + start : shift + end] = sequence.tokens[start:end]
        if not sampled:
            self.probed.append(state)
            self._probed_rows.append(shift + end - 1)
        if sequence is state.sequences[0]:
            positions = state.prompt_scores.take_until(end)
            self.scored += [(state, position) for position in positions]
            self._scored_rows += [shift + position for position in positions]
        if state.pooling and (positions := state.pooling.take_until(end)):
            self.pooled.append((state, state.pooling.weights(positions)))
            self._pooled_rows += range(shift + positions.start, shift + positions.stop)
        if start < state.request.soft_tokens:
            embeddings = self._info.soft_prompts[str(state.options.soft_prompt)][start:end]
            self._overrides.append(embeddings)
            self._override_rows += range(first_row, first_row + len(embeddings))

    def _add_taps(self) -> Taps | None:
        """Fill in `taps`, and return them as the batch needs them."""
        (tapped,) = self._constants.taps.nonzero()
        if not len(tapped):
            return None
        self.taps = taps = StepTaps()
        spans = (self._computed, self._lengths, self._starts)
        for sequence, *span in zip(
            self._sequences[tapped], *(own[tapped].tolist() for own in spans), strict=True
        ):
            taps.add_sequence(sequence, *span)
        for place in self._constants.taps[self._sample_owners].nonzero()[0].tolist():
            state = self.sampled.sequences[place].state
            taps.add_sample(state, place, int(self._sample_rows[place]))
        return taps.for_batch(max(sequence.state.depth for sequence in self._sequences))

    def _find_sources(self, before: "PackedStep | None") -> Ints | None:
        places = np.full(len(self._table.sequences), -1)
        if before:
            if self._is_decode.all() and np.array_equal(before._sampled_rows, self._sampled_rows):
                return None
            places[before._sampled_rows] = np.arange(len(before._sampled_rows))
        return np.where(self._is_decode, places[self._rows], -1)

    def _batch(self, schedule: Schedule) -> HostBatch:
        table = self._table
        constants = self._constants
        starts = self._starts
        # A beam that is still within the shared prompt has no KV of its own to reorder.
        (beams,) = ((constants.beams > 0) & (self._ends > constants.prefix)).nonzero()
        parents = np.arange(len(beams))
        if self.sources is not None:
            on_host = self._is_decode & (self.sources < 0)
            self._tokens[starts[:-1][on_host]] = [
                one.tokens[-1] for one in self._sequences[on_host]
            ]
            known = self._sequences[beams[on_host[beams]]]
            parents[on_host[beams]] += _ints([one.parent - one.index for one in known])

        owners = self._token_owners
        positions = self._computed
        if len(owners) > len(positions):
            positions = np.arange(len(owners)) + (self._computed - starts[:-1])[owners]
        tables = table.block_tables[self._rows, : blocks_for(int(self._lengths.max()))]
        outputs = self._sample_rows
        adapters = constants.adapter_slot
        if others := self._scored_rows + self._pooled_rows + self._probed_rows:
            outputs = np.concatenate([outputs, others])
        return Batch(
            tokens=self._tokens,
            positions=positions,
            slots=tables[owners, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
            starts=starts,
            lengths=self._lengths,
            bidirectional=constants.bidirectional,
            windows=constants.window,
            groups=constants.group,
            prefixes=constants.prefix,
            block_tables=tables,
            output_rows=outputs,
            override_rows=_ints(self._override_rows),
            overrides=np.concatenate(self._overrides),
            adapters=_ints([]) if adapters[-1] == NO_ADAPTER else adapters[owners],
            copies=_ints(schedule.copies).reshape(-1, 2),
            beams=beams,
            beam_parents=parents,
            taps=self._add_taps(),
        )


def _ordered_rows(
    schedule: Schedule, table: SequenceTable, info: ModelInfo
) -> tuple[Rows, NDArray[np.bool_]]:
    """Return the step's `SequenceTable` rows in batch order, and whether each is a decode."""
    rows = schedule.decode_rows
    if schedule.prefills:
        others = [chunk.sequence.row for own in schedule.prefills for chunk in own.chunks]
        rows = np.concatenate([rows, others])
    order = np.arange(len(rows))
    if info.settings.adapter_slots:
        # Group the rows by adapter. The sort is stable, so a request's rows stay together too.
        order = table.constants.adapter_slot[rows].argsort(kind="stable")
    return rows[order], order < len(schedule.decode_rows)


def _ints(values: list[Any]) -> Ints:
    return np.array(values, np.int64)
