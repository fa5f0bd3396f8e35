"""Gives sequences their KV blocks, from the prefix cache where possible."""

from collections import Counter

from serve_app.engine.scheduling.block_pool import BlockPool
from serve_app.engine.scheduling.prefixes import longest_match, publish_tokens
from serve_app.engine.scheduling.sequences import Rows, Sequence, SequenceTable
from serve_app.model.config import BLOCK_SIZE, PADDING_BLOCK, blocks_for


class KVCacheManager:
    """Allocates, shares and frees the KV blocks of sequences."""

    def __init__(self, blocks: int, sinks: int) -> None:
        self.pool = BlockPool(blocks)
        self.table = SequenceTable()
        self.sink_blocks = blocks_for(sinks)

    def reuse_prefix(self, sequence: Sequence) -> None:
        """Give a sequence the cached KV and scores of its first tokens, marked as computed.

        The last block may be only partly the sequence's. `reserve` copies it before it is written.
        """
        first = sequence.computed // BLOCK_SIZE
        state = sequence.state
        if state.cache_salt is None or sequence.published < first:
            return
        start = first * BLOCK_SIZE
        cached, found = longest_match(self.pool, sequence, first)
        if cached and state.shares_by_token:
            scores = [score for block in cached for score in self.pool.scores(block)]
            state.prompt_scores.take_cached(start, scores[: found - start])
        if (end := min(found, state.reusable)) > sequence.computed:
            cached = cached[: blocks_for(end) - first]
            for block in cached:
                self.pool.share(block)
            self._replace_blocks(sequence, first, cached)
            sequence.published = end // BLOCK_SIZE
            self.table.computed[sequence.row] = end
            self._free_behind_window(sequence, end)

    def reserve_next_slots(self, rows: Rows) -> bool:
        """Allocate KV room for one more token in each decoding row of the `SequenceTable`.

        Returns False, having changed nothing, if too few blocks are free. No copy-on-write is
        needed: any other holder of a decoding sequence's unfilled block copies it before writing.
        """
        full = rows[self.table.computed[rows] >= self.table.block_counts[rows] * BLOCK_SIZE]
        if len(full) > self.pool.available:
            return False
        if len(full):
            self.table.append_blocks(full, [self.pool.take() for _ in range(len(full))])
        return True

    def reserve(self, spans: list[tuple[Sequence, int]], copies: list[tuple[int, int]]) -> bool:
        """Allocate writable KV blocks for each (sequence, end position) in `spans`.

        Returns False, having changed nothing, if too few blocks are free. A block is copied before
        it is written if it is shared, or if the prefix cache has the slots to be written. Its
        source and destination are appended to `copies`.
        """
        pool = self.pool
        missing = 0
        writers: Counter[int] = Counter()
        for sequence, end in spans:
            blocks = sequence.blocks
            current = sequence.computed // BLOCK_SIZE
            missing += max(blocks_for(end) - len(blocks), 0)
            writers.update(blocks[current : current + 1])
        # The last holder of a shared block keeps it, or gives it back for another.
        missing += sum(min(count, pool.references[block] - 1) for block, count in writers.items())
        if missing > pool.available:
            return False
        for sequence, end in spans:
            current, slot = divmod(sequence.computed, BLOCK_SIZE)
            unfilled = sequence.blocks[current:]
            shared = unfilled[0] if unfilled else None
            if shared and (pool.references[shared] > 1 or slot < pool.published(shared)):
                # Release first, so that the last holder needs no spare block. The source may then
                # be taken at once, but a step's copies run before any of its writes.
                pool.release(shared)
                unfilled[0] = pool.take()
                if unfilled[0] != shared:
                    copies.append((shared, unfilled[0]))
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
        if state.shares_by_token:
            publish_tokens(self.pool, sequence, min(verified, state.prompt_end))
        while sequence.published < min(verified, state.cacheable) // BLOCK_SIZE:
            index = sequence.published
            self.pool.publish(int(blocks[index]), sequence.block_hash(index))
            sequence.published += 1
        self._free_behind_window(sequence, verified)

    def _free_behind_window(self, sequence: Sequence, verified: int) -> None:
        if window := sequence.state.window:
            blocks = self.table.block_tables[sequence.row]
            left_window = max(verified - window + 1, 0) // BLOCK_SIZE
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
