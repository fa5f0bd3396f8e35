"""Gives sequences their KV blocks, from the prefix cache where it can."""

from collections import Counter

from serve_app.engine.scheduling.block_pool import BlockPool
from serve_app.engine.scheduling.sequences import Rows, Sequence, SequenceTable
from serve_app.model.config import BLOCK_SIZE, PADDING_BLOCK, blocks_for


class KVCacheManager:
    """Allocates, shares and frees the KV blocks of sequences."""

    def __init__(self, blocks: int, sinks: int) -> None:
        self.pool = BlockPool(blocks)
        self.table = SequenceTable()
        self.sink_blocks = blocks_for(sinks)

    def next_hash(self, sequence: Sequence, limit: int) -> bytes | None:
        """That of the first block that it has not filled, if a cached one could take its place."""
        index = sequence.computed // BLOCK_SIZE
        if sequence.state.cache_salt is None:
            return None
        if sequence.published < index or index >= limit // BLOCK_SIZE:
            return None
        return sequence.block_hash(index)

    def reuse_prefix(self, sequence: Sequence, limit: int) -> None:
        """Skip over whatever is cached of its first `limit` tokens."""
        if self.next_hash(sequence, limit) is None:
            return
        start = sequence.published
        cached = []
        for index in range(start, limit // BLOCK_SIZE):
            if (block := self.pool.find(sequence.block_hash(index))) is None:
                break
            self.pool.share(block)
            cached.append(block)
        if cached:
            self._replace_blocks(sequence, start, cached)
            sequence.published += len(cached)
            self.table.computed[sequence.row] = computed = sequence.published * BLOCK_SIZE
            self.confirm(sequence, computed)

    def reserve_next_slots(self, rows: Rows) -> bool:
        """Make room for one more token in each decoding row, or else change nothing.

        A decoding sequence shares no block that it has yet to fill, so nothing is copied.
        """
        full = rows[self.table.computed[rows] >= self.table.block_counts[rows] * BLOCK_SIZE]
        if len(full) > self.pool.available:
            return False
        if len(full):
            self.table.append_blocks(full, [self.pool.take() for _ in range(len(full))])
        return True

    def reserve(self, spans: list[tuple[Sequence, int]], copies: list[tuple[int, int]]) -> bool:
        """Make each sequence's slots writable up to its end, or else change nothing.

        A shared block is copied on writing: the source and destination are added to `copies`.
        """
        pool = self.pool
        missing = 0
        writers: Counter[int] = Counter()
        for sequence, end in spans:
            blocks = sequence.blocks
            current = sequence.computed // BLOCK_SIZE
            missing += max(blocks_for(end) - len(blocks), 0)
            writers.update(blocks[current : current + 1])
        # The last holder of a shared block keeps it.
        missing += sum(min(count, pool.references[block] - 1) for block, count in writers.items())
        if missing > pool.available:
            return False
        for sequence, end in spans:
            current = sequence.computed // BLOCK_SIZE
            unfilled = sequence.blocks[current:]
            if unfilled and pool.references[shared := unfilled[0]] > 1:
                unfilled[0] = pool.take()
                copies.append((shared, unfilled[0]))
                pool.release(shared)
            unfilled += [pool.take() for _ in range(blocks_for(end) - current - len(unfilled))]
            self.table.set_blocks(sequence.row, current, unfilled)
        return True

    def confirm(self, sequence: Sequence, sound: int) -> None:
        """Its first `sound` tokens have proved finite: publish blocks, and drop the unseen."""
        state = sequence.state
        blocks = self.table.block_tables[sequence.row]
        while sequence.published < min(sound, state.cacheable) // BLOCK_SIZE:
            index = sequence.published
            self.pool.publish(int(blocks[index]), sequence.block_hash(index))
            sequence.published += 1
        if state.window:
            unseen = max(sound - state.window + 1, 0) // BLOCK_SIZE
            for index in range(max(sequence.forgotten, self.sink_blocks), unseen):
                self.pool.release(int(blocks[index]))
                blocks[index] = PADDING_BLOCK
            sequence.forgotten = max(sequence.forgotten, unseen)

    def rewind(self, sequence: Sequence) -> None:
        """Drop the KV from its newest token on, such as that of a wrong draft."""
        self.table.computed[sequence.row] = sound = len(sequence.tokens) - 1
        self._replace_blocks(sequence, blocks_for(sound), [])
        self.confirm(sequence, sound)

    def fork(self, parent: Sequence, children: list[Sequence], position: int) -> None:
        """All of them go on from `position`, and share the parent's KV."""
        blocks = parent.blocks
        self.table.computed[parent.row] = position
        for child in children:
            for block in blocks:
                self.pool.share(block)
            self.table.set_blocks(child.row, 0, blocks)
            self.table.computed[child.row] = position
            child.published = parent.published
            child.forgotten = parent.forgotten
            child.hashes = parent.hashes[: position // BLOCK_SIZE]

    def free(self, sequence: Sequence) -> None:
        """Give back its blocks and its row, if it has one."""
        if sequence.table:
            self._replace_blocks(sequence, 0, [])
            self.table.remove(sequence)
            sequence.published = sequence.forgotten = 0

    def _replace_blocks(self, sequence: Sequence, start: int, blocks: list[int]) -> None:
        # Last first, so that a prefix outlives its continuations in the cache.
        for block in reversed(sequence.blocks[start:]):
            self.pool.release(block)
        self.table.set_blocks(sequence.row, start, blocks)
