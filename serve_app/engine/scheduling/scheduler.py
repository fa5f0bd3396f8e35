"""Chooses each step's work by rank, within the seats, a token budget and the free blocks."""

from itertools import takewhile

from serve_app.engine.decoding.picks import Growth
from serve_app.engine.generation import Generation
from serve_app.engine.scheduling.paging import Pager
from serve_app.engine.scheduling.ranking import Ranking
from serve_app.engine.scheduling.turns import Chunk, Turn
from serve_app.model.config import BLOCK_SIZE
from serve_app.protocol.capacity import Capacity


class Scheduler:
    """Turns are `launched`, and later answered by `advance`, `grow` or `remove`.

    One that loses its seat to a better rank only pauses. It gives up its blocks, to be computed
    again, when a better rank needs them. The best fits alone, so it always makes progress.
    """

    def __init__(self, pager: Pager, capacity: Capacity) -> None:
        self.pager, self.capacity = pager, capacity
        self.running: dict[Generation, None] = {}
        """Those that may hold blocks."""
        self.preemptions = 0
        self.cramped = False
        """Whether the last step, being ahead of another, did without a preemption."""
        self._ranking = Ranking(capacity.sequences)
        self._ahead = self._shortest_first = False

    def add(self, generation: Generation) -> None:
        self._ranking.add(generation)

    def remove(self, generation: Generation) -> None:
        generation.over = True
        self._ranking.remove(generation)
        self._release(generation)

    def schedule(self, unanswered: list[Turn]) -> list[Turn]:
        """The step after the one that is still on the device, if any. Streams go before prompts."""
        self._ahead, self.cramped = bool(unanswered), False
        _presume(unanswered)
        seated, streams, prompts = self._seat()
        # Every other step, so that neither a long prompt nor a run of short ones shuts others out.
        if self._shortest_first:
            prompts.sort(key=lambda generation: generation.sequences[0].pending)
        self._shortest_first = bool(prompts) and not self._shortest_first
        turns: list[Turn] = []
        budget = self.capacity.step_tokens
        filling = {key for turn in unanswered for key in turn.fills}
        for place, generation in enumerate(streams + prompts):
            if budget <= 0:
                break
            if generation.ending or generation not in self.running:
                continue
            if place < len(streams):
                turn = _last_tokens(generation, budget)
            else:
                turn = self._turn_of_prompt(generation, budget, turns, filling)
            if turn and self._reserve(turn, seated, turns):
                turns.append(turn)
                budget -= turn.tokens
                filling.update(turn.fills)
        return turns

    def launched(self, turns: list[Turn]) -> None:
        for turn in turns:
            for chunk in turn.chunks:
                chunk.sequence.computed = chunk.end

    def advance(self, turn: Turn) -> None:
        """Answer a turn that was not complete."""
        for chunk in turn.chunks:
            self.pager.confirm(chunk.sequence, chunk.end)

    def grow(self, generation: Generation, growths: list[Growth], drafted: bool) -> None:
        """Answer a complete turn. The generation is over when no sequence goes on."""
        parents, pager = generation.sequences, self.pager
        heirs = {growth.parent: growth for growth in growths}  # The last child needs no copy.
        generation.sequences, generation.forked = [], True
        for growth in growths:
            sequence, tokens = parents[growth.parent], growth.tokens
            if growth is not heirs[growth.parent]:
                sequence = pager.fork(sequence, list(sequence.tokens))
            if sequence.presumed:
                sequence.presumed = False
                sequence.tokens.pop()
            sequence.tokens += tokens
            sound = len(sequence.tokens) - bool(tokens)
            if drafted:
                sequence.computed = sound
                pager.trim(sequence)
            pager.confirm(sequence, sound)
            if growth.ended:
                pager.release(sequence)
            else:
                generation.sequences.append(sequence)
        if len(heirs) < len(parents):
            for place in set(range(len(parents))) - heirs.keys():
                pager.release(parents[place])
        if not generation.sequences:
            self.remove(generation)

    def _seat(self) -> tuple[list[Generation], list[Generation], list[Generation]]:
        """Those with seats by rank, and the same divided into streams and prompts."""
        seated: list[Generation] = []
        streams, prompts = [], []
        seats, admitting = self.capacity.sequences, True
        promised = 0  # Blocks that the seated have yet to take, and one to spare for each.
        for generation in self._ranking.leaders():
            if generation.branches > seats:
                break
            if generation not in self.running:
                admitting = admitting and self._admit(generation, seated, promised)
                if not admitting:
                    continue
            seated.append(generation)
            seats -= generation.branches
            promised += 1
            if generation.decoding:
                streams.append(generation)
            else:
                prompts.append(generation)
                promised += self._missing(generation)
        return seated, streams, prompts

    def _admit(self, generation: Generation, betters: list[Generation], promised: int) -> bool:
        self.pager.reuse_prefix(generation.sequences[0], generation.reusable)
        wanted, pool = self._missing(generation) + promised, self.pager.pool
        if wanted > pool.available and len(self.running) > len(betters):
            victims = self._victims(betters)
            if wanted <= pool.available + sum(victim.blocks_held for victim in victims):
                while wanted > pool.available and self._preempt(victims):
                    pass
        if wanted > pool.available:
            self._release(generation)
            return False
        generation.note_reuse(0)
        self.running[generation] = None
        return True

    def _missing(self, generation: Generation) -> int:
        """Blocks that its present tokens need beyond those that it has."""
        sequences = generation.sequences
        length = max(len(sequence.tokens) for sequence in sequences)
        needed = self.capacity.blocks_needed(
            generation.prompt_end, length, len(sequences), generation.window
        )
        return max(needed - sum(map(bool, sequences[0].blocks)), 0)

    def _turn_of_prompt(
        self, generation: Generation, budget: int, earlier: list[Turn], filling: set[bytes]
    ) -> Turn | None:
        """What it wants of the remaining budget, or None if it must wait."""
        first, alone = generation.sequences[0], len(generation.sequences) == 1
        if generation.forked and not alone:
            return _turn_of_branches(generation, budget)
        before = first.computed
        self.pager.reuse_prefix(first, generation.reusable)
        generation.note_reuse(before)
        # If another is computing its next block, waiting a step is cheaper than repeating that.
        if self.pager.next_key(first, generation.reusable) in filling:
            return None
        if first.computed < generation.bidirectional and generation.bidirectional > budget:
            # A bidirectional prompt cannot be split: one a step may exceed the budget.
            if any(chunk.count > 1 for turn in earlier for chunk in turn.chunks):
                return None
            budget = generation.bidirectional
        end = len(first.tokens) if alone else max(generation.fork_point, generation.bidirectional)
        if end == first.computed:
            first.computed, generation.forked = generation.fork_point, True
            forks = [self.pager.fork(first, other.tokens) for other in generation.sequences[1:]]
            generation.sequences = [first, *forks]
            return _turn_of_branches(generation, budget)
        turn = Turn(generation, [Chunk(first, min(end - first.computed, budget))])
        if first.salt is not None:
            filled = range(first.computed // BLOCK_SIZE, turn.chunks[0].end // BLOCK_SIZE)
            turn.fills = list(map(first.key, filled))
        return turn

    def _reserve(self, turn: Turn, seated: list[Generation], earlier: list[Turn]) -> bool:
        spans, victims = [(chunk.sequence, chunk.end) for chunk in turn.chunks], None
        while not self.pager.reserve(spans, turn.copies):
            if victims is None:
                betters = takewhile(lambda other: other is not turn.generation, seated)
                victims = self._victims([*betters, *(t.generation for t in (*earlier, turn))])
            if not self._preempt(victims):
                return False
        return True

    def _victims(self, spared: list[Generation]) -> list[Generation]:
        """The others that hold blocks, with the worst rank last."""
        ranks = {generation: rank for rank, generation in enumerate(self._ranking.leaders())}
        safe = set(spared)
        others = (generation for generation in self.running if generation not in safe)
        return sorted(others, key=lambda generation: ranks.get(generation, len(ranks)))

    def _preempt(self, victims: list[Generation]) -> bool:
        if self._ahead:
            self.cramped = True  # A victim's last token may still be on the device.
        if self._ahead or not victims:
            return False
        victim = victims.pop()
        self.preemptions += bool(victim.blocks_held)
        victim.preempted = True
        self._release(victim)
        return True

    def _release(self, generation: Generation) -> None:
        self.running.pop(generation, None)
        generation.forked = False
        for sequence in generation.sequences:
            self.pager.release(sequence)


def _presume(unanswered: list[Turn]) -> None:
    """Give each sequence that is being sampled a place for its token."""
    for turn in unanswered:
        generation = turn.generation
        if turn.complete and not generation.over:
            end = generation.prompt_end + generation.options.max_tokens
            generation.ending = all(len(own.tokens) + 1 >= end for own in generation.sequences)
            for sequence in () if generation.ending else generation.sequences:
                sequence.tokens.append(0)
                sequence.presumed = True


def _turn_of_branches(generation: Generation, budget: int) -> Turn | None:
    """Branches that are behind catch up to their last token; then all take it in one step."""
    chunks = []
    for sequence in generation.sequences:
        if count := min(sequence.pending - 1, budget):
            chunks.append(Chunk(sequence, count))
            budget -= count
    if chunks:
        return Turn(generation, chunks)
    return _last_tokens(generation, budget)


def _last_tokens(generation: Generation, budget: int) -> Turn | None:
    if budget < len(generation.sequences):
        return None
    return Turn(generation, [Chunk(sequence, 1) for sequence in generation.sequences])
