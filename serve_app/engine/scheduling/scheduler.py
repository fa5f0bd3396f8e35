"""Chooses each step's work in the queue's order, within the batch size, tokens and blocks."""

from collections.abc import Callable
from functools import partial
from itertools import takewhile

import numpy as np

from serve_app.engine.request_state import RequestState
from serve_app.engine.scheduling.kv_cache import KVCacheManager
from serve_app.engine.scheduling.queue import RequestQueue
from serve_app.engine.scheduling.schedule import Chunk, Prefill, Schedule
from serve_app.engine.scheduling.sequences import Rows, Sequence
from serve_app.model.config import BLOCK_SIZE, blocks_for
from serve_app.protocol.capacity import Capacity

_CAREFUL_TRIES = 4


class Scheduler:
    """A request that loses its running slots to one ahead of it only pauses.

    It is preempted, and so gives up its blocks to be computed again, when one ahead needs them.
    The first in the queue fits alone, so it always makes progress. For the same reason, those
    that fit may go ahead of one that does not: it takes their blocks once that makes it fit.
    """

    def __init__(self, cache: KVCacheManager, capacity: Capacity) -> None:
        self.cache, self.capacity, self._table = cache, capacity, cache.table
        self.running: dict[RequestState, None] = {}
        """Those that have rows in the table, and so may hold blocks."""
        self.preemptions = 0
        self.owes_preemption = False
        """Whether the last schedule did without one, since a step was still on the device."""
        self._queue = RequestQueue(capacity.sequences)
        self._active: list[RequestState] = []
        """Those with running slots in this step, or sitting it out, in the queue's order."""
        self._overlapping = self._shortest_first = False

    def add(self, request: RequestState) -> None:
        self._queue.add(request)

    def remove(self, request: RequestState) -> None:
        self._queue.remove(request)
        self._release(request)
        request.finished = True
        while request.sequences:  # They refer to it, and would keep its memory until a collection.
            request.sequences.pop().finished = True

    def finish(self, sequence: Sequence) -> None:
        """The request is removed with its last sequence."""
        request = sequence.request
        request.sequences.remove(sequence)
        request.decode_rows.remove(sequence.row)
        self.cache.free(sequence)
        if not request.sequences:
            self.remove(request)

    def schedule(self, in_flight: Schedule | None) -> Schedule:
        """The step after the one that is still on the device, if any. Decodes go first."""
        self._overlapping, self.owes_preemption = in_flight is not None, False
        rows, prompts = self._fill_slots()
        schedule = self._schedule_decodes(rows)
        # Every other step, so that neither a long prompt nor a run of short ones shuts others out.
        if self._shortest_first:
            prompts.sort(key=lambda request: _uncomputed(request.sequences[0]))
        self._shortest_first = bool(prompts) and not self._shortest_first
        self._schedule_prefills(schedule, prompts, in_flight.filling if in_flight else set())
        return schedule

    def launched(self, schedule: Schedule) -> None:
        self._table.computed[schedule.decode_rows] += 1
        for prefill in schedule.prefills:
            for chunk in prefill.chunks:
                self._table.computed[chunk.sequence.row] = chunk.end
            if prefill.complete:
                prefill.request.decode_rows = [chunk.sequence.row for chunk in prefill.chunks]

    def _fill_slots(self) -> tuple[Rows, list[RequestState]]:
        """Admit what fits. Returns the active requests' decoding rows, and the other requests."""
        self._active = active = []
        rows: list[int] = []
        prompts = []
        slots, refusals = self.capacity.sequences, 0
        promised = 0  # Blocks that the prompts so far have yet to take.
        for request in self._queue.front():
            if request.sits_out:
                if request in self.running:
                    active.append(request)  # It needs no slot, but keeps its claim to its blocks.
                continue
            if request.branches > slots:
                continue
            if request.decode_rows:
                rows += request.decode_rows
            else:
                # Each that is ahead keeps one block to spare.
                spoken_for = promised + len(active)
                if request not in self.running and not (
                    self._is_worth_trying(request, spoken_for, refusals)
                    and self._admit(request, spoken_for)
                ):
                    refusals += 1
                    continue
                prompts.append(request)
                promised += self._missing_blocks(request)
            active.append(request)
            slots -= request.branches
        return np.array(rows, np.int64), prompts

    def _is_worth_trying(self, request: RequestState, promised: int, refusals: int) -> bool:
        """Looking a prompt up in the prefix cache is slow, so a long queue is judged by size."""
        if self.owes_preemption:  # What it took would be taken back in the next step.
            return False
        if refusals < _CAREFUL_TRIES:
            return True
        return blocks_for(request.prompt_end) + promised <= self.cache.pool.available

    def _admit(self, request: RequestState, promised: int) -> bool:
        self._table.add(request)
        self.cache.reuse_prefix(request.sequences[0], request.reusable)
        wanted, pool = self._missing_blocks(request) + promised, self.cache.pool
        if wanted > pool.available and len(self.running) > len(self._active):
            victims = self._victims(self._active)
            if wanted <= pool.available + sum(victim.blocks_held for victim in victims):
                while wanted > pool.available and self._preempt(victims):
                    pass
        if wanted > pool.available:
            self._release(request)
            return False
        request.count_reuse(0)
        self.running[request] = None
        return True

    def _missing_blocks(self, request: RequestState) -> int:
        """Blocks that its present tokens need beyond those that it has."""
        sequences = request.sequences
        length = max(len(sequence.tokens) for sequence in sequences)
        needed = self.capacity.blocks_needed(
            request.prompt_end, length, len(sequences), request.window
        )
        return max(needed - sum(map(bool, sequences[0].blocks)), 0)

    def _schedule_decodes(self, rows: Rows) -> Schedule:
        table, budget = self._table, self.capacity.step_tokens
        # A sequence whose last token is being sampled needs no further step.
        rows = rows[table.computed[rows] + 1 < table.constants.max_length[rows]]
        if len(rows) > budget:
            groups = table.constants.group[rows]
            rows = rows[:budget][groups[:budget] != groups[budget]]  # Beams cannot be parted.
        if not self.cache.reserve_next_slots(rows):
            rows = self._decode_what_fits(set(rows.tolist()))
        return Schedule(rows, table.sequences[rows].tolist())

    def _decode_what_fits(self, wanted: set[int]) -> Rows:
        """Blocks are short, so requests take them one at a time, and may preempt later ones."""
        rows = []
        for request in self._active:
            own = [row for row in request.decode_rows if row in wanted]
            reserve = partial(self.cache.reserve_next_slots, np.array(own, np.int64))
            if own and self._reserve(request, reserve, None):
                rows += own
        return np.array(rows, np.int64)

    def _schedule_prefills(
        self, schedule: Schedule, prompts: list[RequestState], filling: set[bytes]
    ) -> None:
        budget = self.capacity.step_tokens - schedule.tokens
        for request in prompts:
            if budget <= 0:
                return
            if request not in self.running:  # It has just been preempted.
                continue
            if not (chunks := self._next_chunks(request, budget, schedule, filling)):
                continue
            spans = [(chunk.sequence, chunk.end) for chunk in chunks]
            reserve = partial(self.cache.reserve, spans, schedule.copies)
            if self._reserve(request, reserve, schedule):
                schedule.prefills.append(prefill := Prefill(request, chunks))
                budget -= prefill.tokens
                if not request.forked:
                    schedule.filling.update(_hashes_filled(chunks[0]))

    def _next_chunks(
        self, request: RequestState, budget: int, schedule: Schedule, filling: set[bytes]
    ) -> list[Chunk]:
        """What it wants of the remaining budget, or nothing if it must wait."""
        if request.forked:
            return _chunks_of_branches(request, budget)
        first, *others = request.sequences
        before = first.computed
        self.cache.reuse_prefix(first, request.reusable)
        request.count_reuse(before)
        # If another is computing its next block, waiting a step is cheaper than repeating that.
        next_hash = self.cache.next_hash(first, request.reusable)
        if next_hash in filling or next_hash in schedule.filling:
            return []
        start = first.computed
        if start < request.bidirectional and request.bidirectional > budget:
            # A bidirectional prompt cannot be split: one a step may exceed the budget.
            if any(prefill.tokens > len(prefill.chunks) for prefill in schedule.prefills):
                return []
            budget = request.bidirectional
        end = max(request.fork_point, request.bidirectional) if others else len(first.tokens)
        if start < end:
            return [Chunk(first, start, min(end, start + budget))]
        self.cache.fork(first, others, request.fork_point)
        request.forked = True
        return _chunks_of_branches(request, budget)

    def _reserve(
        self, request: RequestState, reserve: Callable[[], bool], schedule: Schedule | None
    ) -> bool:
        """Preempt until `reserve` succeeds, but none that is ahead or already in the step."""
        victims = None
        while not reserve():
            if victims is None:
                ahead = takewhile(lambda other: other is not request, self._active)
                victims = self._victims([*ahead, request, *(schedule.requests if schedule else [])])
            if not self._preempt(victims):
                return False
        return True

    def _victims(self, spared: list[RequestState]) -> list[RequestState]:
        """The others that hold blocks, in the queue's order."""
        places = {request: place for place, request in enumerate(self._queue.front())}
        safe = set(spared)
        others = (request for request in self.running if request not in safe)
        return sorted(others, key=lambda request: places.get(request, len(places)))

    def _preempt(self, victims: list[RequestState]) -> bool:
        if self._overlapping:
            self.owes_preemption = True  # A victim's last token may still be on the device.
            return False
        if not victims:
            return False
        victim = victims.pop()
        self.preemptions += bool(victim.blocks_held)
        victim.preempted = True
        self._release(victim)
        return True

    def _release(self, request: RequestState) -> None:
        self.running.pop(request, None)
        request.forked, request.decode_rows = False, []
        for sequence in request.sequences:
            self.cache.free(sequence)


def _uncomputed(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.computed


def _hashes_filled(chunk: Chunk) -> list[bytes]:
    if chunk.sequence.request.cache_salt is None:
        return []
    blocks = range(chunk.start // BLOCK_SIZE, chunk.end // BLOCK_SIZE)
    return [chunk.sequence.block_hash(index) for index in blocks]


def _chunks_of_branches(request: RequestState, budget: int) -> list[Chunk]:
    """Branches that are behind catch up to their last token; then all take it in one step."""
    chunks = []
    for sequence in request.sequences:
        if count := min(_uncomputed(sequence) - 1, budget):
            chunks.append(Chunk(sequence, sequence.computed, sequence.computed + count))
            budget -= count
    if chunks or budget < len(request.sequences):
        return chunks
    return [Chunk(one, one.computed, one.computed + 1) for one in request.sequences]
