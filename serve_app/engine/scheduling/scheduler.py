"""Chooses each step's work: the oldest first, within a token budget and the free blocks."""

from collections import OrderedDict

from serve_app.engine.decoding.picks import Growth
from serve_app.engine.generation import Generation
from serve_app.engine.scheduling.paging import Pager
from serve_app.engine.scheduling.turns import Chunk, Turn
from serve_app.model.config import BLOCK_SIZE, blocks_for


class Scheduler:
    """Each turn from `schedule` is answered by `advance`, `grow` or `remove` before the next.

    One is admitted only when those before it have all they want, so a prompt that is being read
    comes after every running stream and never takes its tokens.
    """

    def __init__(self, pager: Pager, step_tokens: int, max_sequences: int) -> None:
        self.pager = pager
        self.step_tokens = step_tokens
        self.max_sequences = max_sequences
        self.waiting: OrderedDict[str, Generation] = OrderedDict()
        self.running: dict[str, Generation] = {}
        self.preemptions = 0

    def blocks_needed(self, prompt: int, length: int, branches: int, window: int) -> int:
        """The most that a generation holds at once while its sequences grow to `length` tokens."""
        shared = (prompt - 1) // BLOCK_SIZE
        whole = shared + branches * (blocks_for(length) - shared)
        in_sight = self.pager.sink_blocks + blocks_for(window + self.step_tokens) + 1
        return min(whole, branches * in_sight) if window else whole

    def add(self, generation: Generation) -> None:
        self.waiting[generation.request.id] = generation

    def remove(self, request_id: str) -> None:
        if generation := self.waiting.pop(request_id, None) or self.running.pop(request_id, None):
            self._release(generation)

    def schedule(self) -> list[Turn]:
        turns: list[Turn] = []
        budget, preemptions = self.step_tokens, self.preemptions
        for generation in list(self.running.values()):
            if generation.request.id not in self.running:
                break
            turn = self._turn(generation, budget, turns)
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

    def grow(self, generation: Generation, growths: list[Growth]) -> None:
        """Record a complete turn. The generation is over when no sequence goes on."""
        parents, pager = generation.sequences, self.pager
        last_child = {growth.parent: place for place, growth in enumerate(growths)}
        generation.sequences = []
        for place, growth in enumerate(growths):
            sequence = parents[growth.parent]
            if place != last_child[growth.parent]:
                sequence = pager.fork(sequence, list(sequence.tokens))
            sequence.tokens += growth.tokens
            pager.settle(sequence, len(sequence.tokens) - bool(growth.tokens))
            if growth.ended:
                pager.release(sequence)
            else:
                generation.sequences.append(sequence)
        for place in range(len(parents)):
            if place not in last_child:
                pager.release(parents[place])
        if not generation.sequences:
            del self.running[generation.request.id]

    def _admit(self, turns: list[Turn], budget: int) -> None:
        if not self.waiting:
            return
        seats = self.max_sequences - sum(j.request.options.branches for j in self.running.values())
        in_flight = {key for turn in turns for key in _keys_completed_by(turn)}
        while self.waiting and budget > 0:
            generation = next(iter(self.waiting.values()))
            seats -= generation.options.branches
            if seats < 0:
                return
            self.pager.reuse_prefix(generation.sequences[0], generation.reusable)
            reused = generation.sequences[0].computed
            fits = self._has_room(generation) and _next_reusable_key(generation) not in in_flight
            turn = self._turn(generation, budget, turns) if fits else None
            if turn is None or not self._try_reserve(turn):
                self._release(generation)
                return
            self.running[generation.request.id] = self.waiting.pop(generation.request.id)
            if generation.cached_tokens is None:
                generation.cached_tokens = min(
                    max(reused - generation.offset, 0), len(generation.request.prompt)
                )
            turns.append(turn)
            in_flight.update(_keys_completed_by(turn))
            budget -= turn.tokens

    def _has_room(self, generation: Generation) -> bool:
        """Whether its present tokens fit, with a block to spare for each running generation."""
        length = max(len(sequence.tokens) for sequence in generation.sequences)
        needed = self.blocks_needed(
            generation.prompt_end, length, len(generation.sequences), generation.window
        )
        held = sum(map(bool, generation.sequences[0].blocks))
        return needed - held + len(self.running) <= self.pager.pool.available

    def _turn(self, generation: Generation, budget: int, earlier: list[Turn]) -> Turn | None:
        """What the generation wants of the remaining budget, or None if it must wait."""
        if budget <= 0:
            return None
        first = generation.sequences[0]
        if (
            not generation.forked
            and first.computed < generation.bidirectional
            and generation.bidirectional > budget
        ):
            # A bidirectional prompt cannot be split: one a step may exceed the budget.
            if any(chunk.count > 1 for turn in earlier for chunk in turn.chunks):
                return None
            budget = generation.bidirectional
        if len(generation.sequences) == 1:
            generation.forked = True
            return Turn(generation, [Chunk(first, min(first.pending, budget))])
        if not generation.forked:
            if shared := max(generation.fork_point, generation.bidirectional) - first.computed:
                return Turn(generation, [Chunk(first, min(shared, budget))])
            self._fork(generation)
        return _branches_turn(generation, budget)

    def _fork(self, generation: Generation) -> None:
        first, *others = generation.sequences
        first.computed = generation.fork_point
        generation.sequences = [first, *(self.pager.fork(first, other.tokens) for other in others)]
        generation.forked = True

    def _reserve(self, turn: Turn) -> bool:
        """Preempt the newest generations until the turn has its blocks, or is itself the newest."""
        while not self._try_reserve(turn):
            request_id, victim = self.running.popitem()
            self._release(victim)
            self.waiting[request_id] = victim
            self.waiting.move_to_end(request_id, last=False)
            self.preemptions += 1
            if victim is turn.generation:
                return False
        return True

    def _try_reserve(self, turn: Turn) -> bool:
        return all(self.pager.reserve(c.sequence, c.count, turn.copies) for c in turn.chunks)

    def _release(self, generation: Generation) -> None:
        generation.forked = False
        for sequence in generation.sequences:
            self.pager.release(sequence)


def _branches_turn(generation: Generation, budget: int) -> Turn | None:
    """Branches that are behind catch up to their last token; then all take it in one step."""
    chunks = []
    for sequence in generation.sequences:
        if count := min(sequence.pending - 1, budget):
            chunks.append(Chunk(sequence, count))
            budget -= count
    if chunks:
        return Turn(generation, chunks)
    if budget < len(generation.sequences):
        return None
    return Turn(generation, [Chunk(sequence, 1) for sequence in generation.sequences])


def _keys_completed_by(turn: Turn) -> list[bytes]:
    sequence, count = turn.chunks[0].sequence, turn.chunks[0].count
    filled = range(sequence.computed // BLOCK_SIZE, (sequence.computed + count) // BLOCK_SIZE)
    return [] if sequence.salt is None else [sequence.key(index) for index in filled]


def _next_reusable_key(generation: Generation) -> bytes | None:
    """If another one is computing this block, waiting a step is cheaper than repeating it."""
    first = generation.sequences[0]
    if first.salt is None or first.computed + BLOCK_SIZE > generation.reusable:
        return None
    return first.key(first.computed // BLOCK_SIZE)
