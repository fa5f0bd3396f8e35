"""Chooses each step's work: the oldest jobs first, within a token budget and the free blocks."""

from collections import OrderedDict

from serve_app.engine.job import Chunk, Growth, Job, Turn
from serve_app.engine.paging import Pager
from serve_app.model.config import BLOCK_SIZE, blocks_for


class Scheduler:
    """Each turn from `schedule` is answered by `advance`, `grow` or `remove` before the next.

    A job is admitted only when those before it have all they want, so a prompt that is being read
    comes after every running stream and never takes its tokens.
    """

    def __init__(self, pager: Pager, step_tokens: int, max_sequences: int) -> None:
        self.pager = pager
        self.step_tokens = step_tokens
        self.max_sequences = max_sequences
        self.waiting: OrderedDict[str, Job] = OrderedDict()
        self.running: dict[str, Job] = {}
        self.preemptions = 0

    def blocks_needed(self, prompt: int, length: int, branches: int, window: int) -> int:
        """The most that a job holds at once while its sequences grow to `length` tokens."""
        shared = (prompt - 1) // BLOCK_SIZE
        whole = shared + branches * (blocks_for(length) - shared)
        in_sight = self.pager.sink_blocks + blocks_for(window + self.step_tokens) + 1
        return min(whole, branches * in_sight) if window else whole

    def add(self, job: Job) -> None:
        self.waiting[job.request.id] = job

    def remove(self, request_id: str) -> None:
        if job := self.waiting.pop(request_id, None) or self.running.pop(request_id, None):
            self._release(job)

    def schedule(self) -> list[Turn]:
        turns: list[Turn] = []
        budget, preemptions = self.step_tokens, self.preemptions
        for job in list(self.running.values()):
            if job.request.id not in self.running:
                break
            turn = self._turn(job, budget, turns)
            if turn is None or not self._reserve(turn):
                return turns
            turns.append(turn)
            budget -= turn.tokens
        if self.preemptions == preemptions:
            self._admit(turns, budget)
        return turns

    def advance(self, turn: Turn) -> None:
        """Record a turn that was not complete."""
        for chunk in turn.chunks:
            self.pager.settle(chunk.sequence, chunk.sequence.computed + chunk.count)

    def grow(self, job: Job, growths: list[Growth]) -> None:
        """Record a complete turn. The job is over when no sequence goes on."""
        parents, pager = job.sequences, self.pager
        last_child = {growth.parent: place for place, growth in enumerate(growths)}
        job.sequences = []
        for place, growth in enumerate(growths):
            sequence = parents[growth.parent]
            if place != last_child[growth.parent]:
                sequence = pager.fork(sequence, list(sequence.tokens))
            sequence.tokens += growth.tokens
            pager.settle(sequence, len(sequence.tokens) - bool(growth.tokens))
            if growth.ended:
                pager.release(sequence)
            else:
                job.sequences.append(sequence)
        for place in range(len(parents)):
            if place not in last_child:
                pager.release(parents[place])
        if not job.sequences:
            del self.running[job.request.id]

    def _admit(self, turns: list[Turn], budget: int) -> None:
        if not self.waiting:
            return
        seats = self.max_sequences - sum(j.request.options.branches for j in self.running.values())
        in_flight = {key for turn in turns for key in _keys_completed_by(turn)}
        while self.waiting and budget > 0:
            job = next(iter(self.waiting.values()))
            seats -= job.request.options.branches
            if seats < 0:
                return
            self.pager.reuse_prefix(job.sequences[0], job.reusable)
            reused = job.sequences[0].computed
            fits = self._has_room(job) and _next_reusable_key(job) not in in_flight
            turn = self._turn(job, budget, turns) if fits else None
            if turn is None or not self._try_reserve(turn):
                self._release(job)
                return
            self.running[job.request.id] = self.waiting.pop(job.request.id)
            if job.cached_tokens is None:
                job.cached_tokens = min(max(reused - job.offset, 0), len(job.request.prompt))
            turns.append(turn)
            in_flight.update(_keys_completed_by(turn))
            budget -= turn.tokens

    def _has_room(self, job: Job) -> bool:
        """Whether its present tokens fit, with a block to spare for each running job."""
        length = max(len(sequence.tokens) for sequence in job.sequences)
        needed = self.blocks_needed(job.prompt_end, length, len(job.sequences), job.window)
        held = sum(map(bool, job.sequences[0].blocks))
        return needed - held + len(self.running) <= self.pager.pool.available

    def _turn(self, job: Job, budget: int, earlier: list[Turn]) -> Turn | None:
        """What the job wants of the remaining budget, or None if it must wait."""
        if budget <= 0:
            return None
        first = job.sequences[0]
        if not job.forked and first.computed < job.bidirectional and job.bidirectional > budget:
            # A bidirectional prompt cannot be split: one a step may exceed the budget.
            if any(chunk.count > 1 for turn in earlier for chunk in turn.chunks):
                return None
            budget = job.bidirectional
        if len(job.sequences) == 1:
            job.forked = True
            return Turn(job, [Chunk(first, min(first.pending, budget))])
        if not job.forked:
            if shared := max(job.fork_point, job.bidirectional) - first.computed:
                return Turn(job, [Chunk(first, min(shared, budget))])
            self._fork(job)
        return _branches_turn(job, budget)

    def _fork(self, job: Job) -> None:
        first, *others = job.sequences
        first.computed = job.fork_point
        job.sequences = [first, *(self.pager.fork(first, other.tokens) for other in others)]
        job.forked = True

    def _reserve(self, turn: Turn) -> bool:
        """Preempt the newest jobs until the turn has its blocks, or is itself the newest."""
        while not self._try_reserve(turn):
            request_id, victim = self.running.popitem()
            self._release(victim)
            self.waiting[request_id] = victim
            self.waiting.move_to_end(request_id, last=False)
            self.preemptions += 1
            if victim is turn.job:
                return False
        return True

    def _try_reserve(self, turn: Turn) -> bool:
        return all(self.pager.reserve(c.sequence, c.count, turn.copies) for c in turn.chunks)

    def _release(self, job: Job) -> None:
        job.forked = False
        for sequence in job.sequences:
            self.pager.release(sequence)


def _branches_turn(job: Job, budget: int) -> Turn | None:
    """Branches that are behind catch up to their last token; then all take it in one step."""
    chunks = []
    for sequence in job.sequences:
        if count := min(sequence.pending - 1, budget):
            chunks.append(Chunk(sequence, count))
            budget -= count
    if chunks:
        return Turn(job, chunks)
    if budget < len(job.sequences):
        return None
    return Turn(job, [Chunk(sequence, 1) for sequence in job.sequences])


def _keys_completed_by(turn: Turn) -> list[bytes]:
    sequence, count = turn.chunks[0].sequence, turn.chunks[0].count
    filled = range(sequence.computed // BLOCK_SIZE, (sequence.computed + count) // BLOCK_SIZE)
    return [] if sequence.salt is None else [sequence.key(index) for index in filled]


def _next_reusable_key(job: Job) -> bytes | None:
    """If another job is computing this block, waiting a step is cheaper than repeating it."""
    first = job.sequences[0]
    if first.salt is None or first.computed + BLOCK_SIZE > job.reusable:
        return None
    return first.key(first.computed // BLOCK_SIZE)
