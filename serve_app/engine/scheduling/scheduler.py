"""Chooses each step's work in queue order, within the batch size, token budget and KV blocks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from serve_app.engine.request_state import RequestState
from serve_app.engine.scheduling.kv_cache import KVCacheManager
from serve_app.engine.scheduling.prefixes import Promises, is_promised, promises_of
from serve_app.engine.scheduling.queue import RequestQueue
from serve_app.engine.scheduling.sequences import Rows, Sequence
from serve_app.model.config import blocks_for
from serve_app.protocol.capacity import Capacity


class ScheduledTokens(NamedTuple):
    """The positions from `start` up to `end` of one sequence, which a step computes."""

    sequence: Sequence
    start: int
    end: int


class Prefill:
    """One request's prefill in a step: a chunk of its prompt, or a recompute after preemption."""

    def __init__(self, state: RequestState, chunks: list[ScheduledTokens]) -> None:
        self.state = state
        self.chunks = chunks
        self.tokens = sum(chunk.end - chunk.start for chunk in chunks)
        reaching = sum(chunk.end == len(chunk.sequence.tokens) for chunk in chunks)
        self.complete = reaching == len(state.sequences)
        """Whether every sequence reaches its last token, so that the request decodes next."""
        self.sampled = self.complete and state.options.max_tokens > 0


@dataclass
class Schedule:
    """The work that the scheduler has chosen for one step."""

    decode_rows: Rows
    """The `SequenceTable` rows that decode: each computes the token that it sampled last."""
    decodes: list[Sequence] = field(default_factory=list)
    """The sequences in `decode_rows`."""
    prefills: list[Prefill] = field(default_factory=list)
    drafts: dict[Sequence, list[int]] = field(default_factory=dict)
    """Maps a sequence to the draft tokens that the step verifies."""
    copies: list[tuple[int, int]] = field(default_factory=list)
    """The source and destination of each KV block to copy before the step."""
    filling: Promises = field(default_factory=dict)
    """The prompt prefixes that the step adds to the prefix cache."""
    states: int = 0
    """The number of hidden states that the step reads from prompts, over all layers."""

    @property
    def tokens(self) -> int:
        """The number of tokens to compute, not counting draft tokens."""
        return len(self.decode_rows) + sum(prefill.tokens for prefill in self.prefills)

    @property
    def requests(self) -> list[RequestState]:
        decoding = dict.fromkeys(sequence.state for sequence in self.decodes)
        return [*decoding, *(prefill.state for prefill in self.prefills)]


STEP_STATES = 4096
"""The most hidden states that a step reads from prompts. This bounds their memory on the device."""
_CAREFUL_TRIES = 4
"""The failed admissions in a step after which requests are first screened by prompt length."""


class Scheduler:
    """Decides which tokens each step computes, and gives their sequences KV blocks.

    A running request that loses its batch slots to a request ahead of it only pauses. It is
    preempted when a request ahead needs its blocks, and its tokens are computed again later.

    The first request in the queue fits alone, so it always makes progress. Smaller requests may run
    ahead of one that does not fit yet: it preempts them as soon as that would make it fit.
    """

    def __init__(self, cache: KVCacheManager, capacity: Capacity) -> None:
        self.cache = cache
        self.capacity = capacity
        self._table = cache.table
        self.running: dict[RequestState, None] = {}
        """The admitted requests, which have rows in the table and may hold KV blocks."""
        self.preemptions = 0
        self.deferred_preemption = False
        """True if the latest schedule put off a preemption, because a step was still running."""
        self._queue = RequestQueue(capacity.sequences)
        self._active: list[RequestState] = []
        """The running requests that have batch slots or wait for a grammar mask, in queue order."""
        self._overlapping = self._shortest_first = False

    def add(self, state: RequestState) -> None:
        self._queue.add(state)

    def remove(self, state: RequestState) -> None:
        """Take a request out of the queue, free its blocks, and mark its sequences finished."""
        self._queue.remove(state)
        self._release(state)
        state.scheduling.finished = True
        # Sequences refer back to the state. Breaking that cycle frees their memory at once.
        while state.sequences:
            state.sequences.pop().finished = True

    def remove_sequence(self, sequence: Sequence) -> None:
        """Free a finished sequence's blocks. Its request stays in the queue until `remove`."""
        state = sequence.state
        state.sequences.remove(sequence)
        state.scheduling.decode_rows.remove(sequence.row)
        self.cache.free(sequence)

    def schedule(self, in_flight: Schedule | None) -> Schedule:
        """Choose the next step's work: decodes first, and then prefills.

        `in_flight` is the schedule of the step that is still on the device, if there is one.
        """
        self._overlapping = in_flight is not None
        self.deferred_preemption = False
        rows, prompts = self._fill_slots()
        schedule = self._schedule_decodes(rows)
        # Alternate with queue order, so that neither a long prompt nor short ones starve the rest.
        if self._shortest_first:
            prompts.sort(key=lambda state: _uncomputed(state.sequences[0]))
        self._shortest_first = bool(prompts) and not self._shortest_first
        self._schedule_prefills(schedule, prompts, in_flight.filling if in_flight else {})
        return schedule

    def launched(self, schedule: Schedule) -> None:
        """Mark a schedule's tokens as computed, once its step has been launched."""
        self._table.computed[schedule.decode_rows] += 1
        for prefill in schedule.prefills:
            for chunk in prefill.chunks:
                self._table.computed[chunk.sequence.row] = chunk.end
            if prefill.complete:
                prefill.state.scheduling.decode_rows = [
                    chunk.sequence.row for chunk in prefill.chunks
                ]

    def _fill_slots(self) -> tuple[Rows, list[RequestState]]:
        """Choose the step's requests in queue order, up to the batch size, admitting any that fit.

        Return the table rows of the requests that decode, and the requests that need a prefill.
        """
        self._active = active = []
        rows: list[int] = []
        prompts = []
        slots = self.capacity.sequences
        refusals = 0
        promised = 0  # Blocks that the prefills chosen so far will still need.
        for state in self._queue.front():
            if state.masking.sits_out:
                if state in self.running:
                    active.append(state)  # The request needs no slot, but keeps its blocks.
                continue
            if state.branches > slots:
                continue
            if state.scheduling.decode_rows:
                rows += state.scheduling.decode_rows
            else:
                # Leave one spare block for each request ahead, to decode into.
                spoken_for = promised + len(active)
                if state not in self.running and not (
                    self._is_worth_trying(state, spoken_for, refusals)
                    and self._admit(state, spoken_for)
                ):
                    refusals += 1
                    continue
                prompts.append(state)
                promised += self._missing_blocks(state)
            active.append(state)
            slots -= state.branches
        return np.array(rows, np.int64), prompts

    def _is_worth_trying(self, state: RequestState, promised: int, refusals: int) -> bool:
        """Whether to attempt a request's admission, which needs a slow look-up in the prefix cache.

        After a few `refusals` in one step, only prompts that would fit with no cache hit are tried.
        """
        if self.deferred_preemption:  # The next step would take its blocks back.
            return False
        if refusals < _CAREFUL_TRIES:
            return True
        return blocks_for(state.prompt_end) + promised <= self.cache.pool.available

    def _admit(self, state: RequestState, promised: int) -> bool:
        """Admit a waiting request if there are enough free KV blocks, and return whether there are.

        `promised` blocks are set aside for the requests ahead of it. Requests behind it are
        preempted, but only if that frees enough.
        """
        self._table.add(state)
        self.cache.reuse_prefix(state.sequences[0])
        wanted = self._missing_blocks(state) + promised
        pool = self.cache.pool
        if wanted > pool.available and len(self.running) > len(self._active):
            victims = self._victims(self._active)
            if wanted <= pool.available + sum(victim.blocks_held for victim in victims):
                while wanted > pool.available and self._preempt(victims):
                    pass
        if wanted > pool.available:
            self._release(state)
            return False
        _count_reuse(state, 0)
        self.running[state] = None
        return True

    def _missing_blocks(self, state: RequestState) -> int:
        """Return how many more blocks a request needs for the tokens that it has now."""
        sequences = state.sequences
        length = max(len(sequence.tokens) for sequence in sequences)
        needed = self.capacity.blocks_needed(state.prompt_end, length, len(sequences), state.window)
        return max(needed - sum(map(bool, sequences[0].blocks)), 0)

    def _schedule_decodes(self, rows: Rows) -> Schedule:
        table = self._table
        budget = self.capacity.step_tokens
        # A sequence whose last token is being sampled needs no further step.
        rows = rows[table.computed[rows] + 1 < table.constants.max_length[rows]]
        if len(rows) > budget:
            groups = table.constants.group[rows]
            rows = rows[:budget][groups[:budget] != groups[budget]]  # Keep beams together.
        if not self.cache.reserve_next_slots(rows):
            rows = self._decode_what_fits(set(rows.tolist()))
        return Schedule(rows, table.sequences[rows].tolist())

    def _decode_what_fits(self, wanted: set[int]) -> Rows:
        """Allocate KV blocks for the `wanted` decode rows when there are too few for all of them.

        Requests are served in queue order, and may preempt later requests. Returns the rows that
        fit.
        """
        rows = []
        for state in self._active:
            own = [row for row in state.scheduling.decode_rows if row in wanted]
            reserve = partial(self.cache.reserve_next_slots, np.array(own, np.int64))
            if own and self._reserve(state, reserve, None):
                rows += own
        return np.array(rows, np.int64)

    def _schedule_prefills(
        self, schedule: Schedule, prompts: list[RequestState], filling: Promises
    ) -> None:
        budget = self.capacity.step_tokens - schedule.tokens
        for state in prompts:
            if budget <= 0:
                return
            if state not in self.running:  # The request has just been preempted.
                continue
            if not (chunks := self._next_chunks(state, budget, schedule, filling)):
                continue
            spans = [(chunk.sequence, chunk.end) for chunk in chunks]
            reserve = partial(self.cache.reserve, spans, schedule.copies)
            if self._reserve(state, reserve, schedule):
                schedule.prefills.append(prefill := Prefill(state, chunks))
                budget -= prefill.tokens
                if state.reader:
                    schedule.states += state.reader.states_until(chunks[0].end)
                if not state.scheduling.forked:
                    schedule.filling |= promises_of(*chunks[0])

    def _next_chunks(
        self, state: RequestState, budget: int, schedule: Schedule, filling: Promises
    ) -> list[ScheduledTokens]:
        """Return a request's next prefill chunks within the token budget, or none if it must wait.

        The first sequence computes the prompt alone, and is forked into the others at its end.
        """
        if state.scheduling.forked:
            return _chunks_of_branches(state, budget)
        first, *others = state.sequences
        before = first.computed
        self.cache.reuse_prefix(first)
        _count_reuse(state, before)
        if is_promised(first, filling, schedule.filling):
            return []
        start = first.computed
        if start < state.bidirectional and state.bidirectional > budget:
            # A bidirectional prompt cannot be chunked, so one in each step may exceed the budget.
            if any(prefill.tokens > len(prefill.chunks) for prefill in schedule.prefills):
                return []
            budget = state.bidirectional
        end = max(state.fork_point, state.bidirectional) if others else len(first.tokens)
        if start < end:
            end = min(end, start + budget)
            if state.reader:
                within = state.reader.end_within(max(STEP_STATES - schedule.states, 0), end)
                if within <= start and schedule.states:
                    return []
                end = max(within, start + 1, state.bidirectional)
            return [ScheduledTokens(first, start, end)]
        self.cache.fork(first, others, state.fork_point)
        state.scheduling.forked = True
        return _chunks_of_branches(state, budget)

    def _reserve(
        self, state: RequestState, reserve: Callable[[], bool], schedule: Schedule | None
    ) -> bool:
        """Preempt requests until `reserve` succeeds, and return whether it did.

        Requests that are ahead of `state`, or already in `schedule`, are never preempted.
        """
        victims = None
        while not reserve():
            if victims is None:
                ahead = takewhile(lambda other: other is not state, self._active)
                victims = self._victims([*ahead, state, *(schedule.requests if schedule else [])])
            if not self._preempt(victims):
                return False
        return True

    def _victims(self, spared: list[RequestState]) -> list[RequestState]:
        """Return the running requests that are not `spared`, in queue order."""
        places = {state: place for place, state in enumerate(self._queue.front())}
        safe = set(spared)
        others = (state for state in self.running if state not in safe)
        return sorted(others, key=lambda state: places.get(state, len(places)))

    def _preempt(self, victims: list[RequestState]) -> bool:
        """Preempt the last of `victims`, and return whether a request was preempted.

        Nothing is preempted while a step is running on the device. `deferred_preemption` is set
        instead, which makes the engine wait for that step.
        """
        if self._overlapping:
            self.deferred_preemption = True  # A victim's last token may still be on the device.
            return False
        if not victims:
            return False
        victim = victims.pop()
        if victim.blocks_held:
            self.preemptions += 1
        victim.scheduling.preempted = True
        self._release(victim)
        return True

    def _release(self, state: RequestState) -> None:
        self.running.pop(state, None)
        state.scheduling.forked = False
        state.scheduling.decode_rows = []
        for sequence in state.sequences:
            self.cache.free(sequence)


def _count_reuse(state: RequestState, before: int) -> None:
    """Add the prompt tokens that the prefix cache has just supplied to `cached_tokens`.

    They start at position `before`. Hits after a preemption are not counted.
    """
    if not state.scheduling.preempted:
        reached = min(state.sequences[0].computed, state.prompt_end)
        start = max(before, state.request.soft_tokens)
        state.scheduling.cached_tokens += max(reached - start, 0)


def _uncomputed(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.computed


def _chunks_of_branches(state: RequestState, budget: int) -> list[ScheduledTokens]:
    """Return the next prefill chunks of a request that has forked into choices or beams.

    Each sequence is first computed up to just before its last token. All then compute that token in
    the same step, so that they are sampled together.
    """
    chunks = []
    for sequence in state.sequences:
        if count := min(_uncomputed(sequence) - 1, budget):
            chunks.append(ScheduledTokens(sequence, sequence.computed, sequence.computed + count))
            budget -= count
    if chunks or budget < len(state.sequences):
        return chunks
    return [ScheduledTokens(one, one.computed, one.computed + 1) for one in state.sequences]
