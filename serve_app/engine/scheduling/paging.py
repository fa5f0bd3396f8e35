"""Keeps each sequence's block table in step with its tokens."""

from dataclasses import replace

from serve_app.engine.scheduling.blocks import BlockPool
from serve_app.engine.scheduling.sequence import Sequence
from serve_app.model.config import BLOCK_SIZE, PADDING_BLOCK, blocks_for


class Pager:
    def __init__(self, blocks: int, sinks: int) -> None:
        self.pool = BlockPool(blocks)
        self.sink_blocks = blocks_for(sinks)

    def reuse_prefix(self, sequence: Sequence, limit: int) -> None:
        """Give a sequence without blocks whatever is cached of its first `limit` tokens."""
        for index in range(0 if sequence.salt is None else limit // BLOCK_SIZE):
            block = self.pool.find(sequence.key(index))
            if block is None:
                break
            self.pool.share(block)
            sequence.blocks.append(block)
        sequence.published = len(sequence.blocks)
        self.settle(sequence, len(sequence.blocks) * BLOCK_SIZE)

    def reserve(self, sequence: Sequence, count: int, copies: list[tuple[int, int]]) -> bool:
        """Make the next `count` slots writable. After False, free some blocks and call again."""
        blocks, pool = sequence.blocks, self.pool
        current = sequence.computed // BLOCK_SIZE
        shared = current < len(blocks) and pool.references[blocks[current]] > 1
        missing = max(blocks_for(sequence.computed + count) - len(blocks), 0)
        if missing + shared > pool.available:
            return False
        if shared:
            original, blocks[current] = blocks[current], pool.take()
            copies.append((original, blocks[current]))
            pool.release(original)
        blocks += [pool.take() for _ in range(missing)]
        return True

    def settle(self, sequence: Sequence, computed: int) -> None:
        """Record progress: publish full blocks, and drop those of failed drafts or out of sight."""
        blocks = sequence.blocks
        sequence.computed = computed
        while len(blocks) > blocks_for(computed):
            self.pool.release(blocks.pop())
        while sequence.salt is not None and sequence.published < computed // BLOCK_SIZE:
            self.pool.publish(blocks[sequence.published], sequence.key(sequence.published))
            sequence.published += 1
        if sequence.window:
            unseen = max(computed - sequence.window + 1, 0) // BLOCK_SIZE
            for index in range(max(sequence.forgotten, self.sink_blocks), unseen):
                self.pool.release(blocks[index])
                blocks[index] = PADDING_BLOCK
            sequence.forgotten = unseen

    def fork(self, parent: Sequence, tokens: list[int]) -> Sequence:
        """A sequence that shares the parent's KV; `tokens` must agree with all that is computed."""
        for block in parent.blocks:
            self.pool.share(block)
        keys = parent.keys[: parent.computed // BLOCK_SIZE]
        return replace(parent, tokens=tokens, blocks=list(parent.blocks), keys=keys)

    def release(self, sequence: Sequence) -> None:
        # Last first, so that a prefix outlives its continuations in the cache.
        while sequence.blocks:
            self.pool.release(sequence.blocks.pop())
        sequence.computed = sequence.published = sequence.forgotten = 0
