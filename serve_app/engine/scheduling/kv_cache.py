"""Gives sequences their KV blocks, from the prefix cache where possible."""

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
        """Return the prefix cache's key for the next block that a sequence would have to compute.

        Returns None if that block cannot come from the cache, such as when it extends past the
        first `limit` tokens.
        """
        index = sequence.computed // BLOCK_SIZE
        if sequence.state.cache_salt is None:
            return None
        if sequence.published < index or index >= limit // BLOCK_SIZE:
            return None
        return sequence.block_hash(index)

    def reuse_prefix(self, sequence: Sequence, limit: int) -> None:
        """Give a sequence the cached blocks of its first `limit` tokens, marked as computed."""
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
        """Allocate KV room for one more token in each decoding row of the `SequenceTable`.

        Returns False, having changed nothing, if too few blocks are free. A decoding sequence
        shares no unfilled block, so no copy-on-write is needed.
        """
        full = rows[self.table.computed[rows] >= self.table.block_counts[rows] * BLOCK_SIZE]
        if len(full) > self.pool.available:
            return False
        if len(full):
            self.table.append_blocks(full, [self.pool.take() for _ in range(len(full))])
        return True

    def reserve(self, spans: list[tuple[Sequence, int]], copies: list[tuple[int, int]]) -> bool:
        """Allocate writable KV blocks for each (sequence, end position) in `spans`.

        Returns False, having changed nothing, if too few blocks are free. A shared block is copied
        before it is written: its source and destination are appended to `copies`.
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

    def confirm(self, sequence: Sequence, verified: int) -> None:
        """Add a sequence's full blocks to the prefix cache, and free any behind its sliding window.

        `verified` is the number of leading tokens that are accepted and whose step gave finite
        results.
        """
        state = sequence.state
        blocks = self.table.block_tables[sequence.row]
        while sequence.published < min(verified, state.cacheable) // BLOCK_SIZE:
            index = sequence.published
            self.pool.publish(int(blocks[index]), sequence.block_hash(index))
            sequence.published += 1
        if state.window:
            left_window = max(verified - state.window + 1, 0) // BLOCK_SIZE
            for index in range(max(sequence.dropped, self.sink_blocks), left_window):
                self.pool.release(int(blocks[index]))
                blocks[index] = PADDING_BLOCK
            sequence.dropped = max(sequence.dropped, left_window)

    def rewind(self, sequence: Sequence) -> None:
        """Roll a sequence's KV back to just before its newest token, as after a rejected draft."""
        self.table.computed[sequence.row] = verified = len(sequence.tokens) - 1
        self._replace_blocks(sequence, blocks_for(verified), [])
        self.confirm(sequence, verified)

    def fork(self, parent: Sequence, children: list[Sequence], position: int) -> None:
        """Share the parent's blocks with the children. All then continue from `position`."""
        blocks = parent.blocks
        self.table.computed[parent.row] = position
        for child in children:
            for block in blocks:
                self.pool.share(block)
            self.table.set_blocks(child.row, 0, blocks)
            self.table.computed[child.row] = position
            child.published = parent.published
            child.dropped = parent.dropped
            child.hashes = parent.hashes[: position // BLOCK_SIZE]

    def free(self, sequence: Sequence) -> None:
        """Free a sequence's blocks and its row in the table, if it has a row."""
        if sequence.table:
            self._replace_blocks(sequence, 0, [])
            self.table.remove(sequence)
            sequence.published = sequence.dropped = 0

    def _replace_blocks(self, sequence: Sequence, start: int, blocks: list[int]) -> None:
        # Release the last block first, so that a prefix is evicted after its continuations.
        for block in reversed(sequence.blocks[start:]):
            self.pool.release(block)
        self.table.set_blocks(sequence.row, start, blocks)
