"""A schedule as the packed batch that the model reads, and the order of its output rows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.engine.request_state import RequestState
from serve_app.engine.sampling.rows import LogitRows
from serve_app.engine.scheduling.schedule import Chunk, Schedule
from serve_app.engine.scheduling.sequences import Rows, Sequence, SequenceTable
from serve_app.model.adapters.weights import NO_ADAPTER
from serve_app.model.batch import Batch, HostBatch
from serve_app.model.config import BLOCK_SIZE
from serve_app.protocol.card import ModelCard

Ints = NDArray[np.int64]
_NONE = np.zeros(0, np.int64)


class InFlight(NamedTuple):
    """The batch's inputs that the step before has yet to bring back, with their places in it."""

    token_rows: Ints
    token_places: Ints
    beams: Ints
    beam_places: Ints


class PackedStep:
    """The output rows are those that are sampled, then those scored, then those probed.

    A chunk that is not sampled is probed by its last row, so that a NaN is noticed before its KV
    goes into the prefix cache.
    """

    def __init__(
        self, schedule: Schedule, table: SequenceTable, card: ModelCard, before: "PackedStep | None"
    ) -> None:
        self._schedule, self._table = schedule, table
        self._lay_out(schedule, table)
        self.scored: list[tuple[RequestState, int]] = []
        """Each scored row's request and position."""
        self.probed: list[RequestState] = []
        self._tokens = np.zeros(self._starts[-1], np.int64)
        self._scored_rows: list[int] = []
        self._probed_rows: list[int] = []
        self._override_rows: list[int] = []
        self._overrides = [np.empty((0, card.config.width), np.float32)]
        self._is_sampled = self._is_decode.copy()
        for prefill in schedule.prefills:
            for chunk in prefill.chunks:
                self._add_chunk(chunk, card, sampled=prefill.sampled)
        for sequence, draft in schedule.drafts.items():
            end = self._starts[self._index_of_row[sequence.row] + 1]
            self._tokens[end - len(draft) : end] = draft

        # A beam that has only its prompt's shared part so far has nothing to reorder.
        is_beam = (self._params["beams"] > 0) & (self._ends > self._constants["prefix"])
        self._beams = np.flatnonzero(is_beam)
        self.in_flight = self._add_decodes(before)
        self.batch = self._batch(self._sample_rows())

    def filled_blocks(self) -> list[tuple[Sequence, int]]:
        """The sequences that may have a block to publish or drop, and the position each reaches."""
        changed = (self._ends % BLOCK_SIZE == 0) | (self._constants["window"] > 0)
        indices = np.flatnonzero(changed | ~self._is_decode)
        return list(zip(self._sequences[indices], self._ends[indices].tolist(), strict=True))

    def _lay_out(self, schedule: Schedule, table: SequenceTable) -> None:
        """Order the sequences, and take their rows of the table, which may soon be reused."""
        chunks = [chunk for prefill in schedule.prefills for chunk in prefill.chunks]
        decodes = len(schedule.decode_rows)
        rows: Rows = np.concatenate(
            [schedule.decode_rows, np.array([chunk.sequence.row for chunk in chunks], np.int64)]
        )
        counts = np.ones(len(rows), np.int64)
        counts[decodes:] = [chunk.end - chunk.start for chunk in chunks]
        # Each adapter's rows lie together. The sort is stable, so each request's do too.
        order = np.argsort(table.constants["adapter_slot"][rows], kind="stable")
        self._rows, self._is_decode = rows[order], order < decodes
        self._index_of_row = np.zeros(len(table.sequences), np.int64)
        self._index_of_row[self._rows] = np.arange(len(rows))
        self._sequences = table.sequences[self._rows]
        self._constants = table.constants.take(self._rows)
        self._params = table.sampling.take(self._rows)
        self._computed = table.computed[self._rows]
        self._ends = self._computed + counts[order]
        self._drafted = np.zeros(len(rows), np.int64)
        for sequence, draft in schedule.drafts.items():
            self._drafted[self._index_of_row[sequence.row]] = len(draft)
        self._starts = np.zeros(len(rows) + 1, np.int64)
        np.cumsum(counts[order] + self._drafted, out=self._starts[1:])

    def _add_chunk(self, chunk: Chunk, card: ModelCard, *, sampled: bool) -> None:
        sequence, start, end = chunk
        request, index = sequence.request, self._index_of_row[sequence.row]
        shift = int(self._starts[index]) - start  # From a position to its row.
        self._tokens[shift + start : shift + end] = sequence.tokens[start:end]
        self._is_sampled[index] = sampled
        if not sampled:
            self.probed.append(request)
            self._probed_rows.append(shift + end - 1)
        if sequence is request.sequences[0]:
            positions = request.prompt_scores.take_until(end)
            self.scored += [(request, position) for position in positions]
            self._scored_rows += [shift + position for position in positions]
        if start < request.request.soft_tokens:
            embeddings = card.soft_prompts[str(request.options.soft_prompt)][start:end]
            self._overrides.append(embeddings)
            self._override_rows += range(shift + start, shift + start + len(embeddings))

    def _add_decodes(self, before: "PackedStep | None") -> InFlight:
        """Fill in the tokens and beams' parents that the host has, and list the others."""
        places = np.full(len(self._table.sequences), -1)
        if before:
            places[before._sampled_table_rows] = np.arange(len(before._sampled_table_rows))
        places = np.where(self._is_decode, places[self._rows], -1)
        on_host, on_device = self._is_decode & (places < 0), places >= 0
        firsts, beams = self._starts[:-1], self._beams
        self._tokens[firsts[on_host]] = [one.tokens[-1] for one in self._sequences[on_host]]
        self._beam_parents = np.arange(len(beams))
        if not len(beams):
            return InFlight(firsts[on_device], places[on_device], _NONE, _NONE)
        offsets = [one.parent - one.index for one in self._sequences[beams[on_host[beams]]]]
        self._beam_parents[on_host[beams]] += np.array(offsets, np.int64)
        carried = np.flatnonzero(on_device[beams])
        return InFlight(firsts[on_device], places[on_device], carried, places[beams[carried]])

    def _sample_rows(self) -> Ints:
        """A sampled sequence has a row for its last token, and one for each of its draft's."""
        counts = (1 + self._drafted) * self._is_sampled
        owners = np.repeat(np.arange(len(counts)), counts)
        first_places = np.cumsum(counts) - counts
        accepted = np.arange(len(owners)) - first_places[owners]
        drafts: dict[int, list[int]] = {}
        for sequence, draft in self._schedule.drafts.items():
            first = int(first_places[self._index_of_row[sequence.row]])
            drafts |= {first + count: draft[:count] for count in range(1, len(draft) + 1)}
        generated = (self._ends - self._constants["prompt_end"])[owners] + accepted
        sequences = self._sequences[owners].tolist()
        self.sampled = LogitRows(sequences, self._params.take(owners), generated, drafts)
        self._sampled_table_rows = self._rows[owners]
        rows: Ints = (self._starts[1:] - 1 - self._drafted)[owners] + accepted
        return rows

    def _batch(self, sample_rows: Ints) -> HostBatch:
        table, constants, starts = self._table, self._constants, self._starts
        owners = np.repeat(np.arange(len(self._rows)), np.diff(starts))
        positions = np.arange(starts[-1]) + (self._computed - starts[:-1])[owners]
        tables = table.block_tables[self._rows, : table.block_counts[self._rows].max()]
        others = np.array(self._scored_rows + self._probed_rows, np.int64)
        adapters = constants["adapter_slot"]
        return Batch(
            tokens=self._tokens,
            positions=positions,
            slots=tables[owners, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
            starts=starts,
            lengths=self._ends + self._drafted,
            bidirectional=constants["bidirectional"].copy(),
            windows=constants["window"].copy(),
            groups=constants["group"].copy(),
            prefixes=constants["prefix"].copy(),
            block_tables=tables,
            output_rows=np.concatenate([sample_rows, others]),
            override_rows=np.array(self._override_rows, np.int64),
            overrides=np.concatenate(self._overrides),
            adapters=_NONE if adapters[-1] == NO_ADAPTER else adapters[owners],
            copies=np.array(self._schedule.copies, np.int64).reshape(-1, 2),
            beams=self._beams,
            beam_parents=self._beam_parents,
        )
