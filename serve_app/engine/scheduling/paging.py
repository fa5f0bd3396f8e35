"""Keeps each sequence's block table in step with its tokens."""

from dataclasses import replace

from serve_app.engine.scheduling.blocks import BlockPool
from serve_app.engine.scheduling.sequence import Sequence
from serve_app.model.config import BLOCK_SIZE, PADDING_BLOCK, blocks_for


class Pager:
    def __init__(self, blocks: int, sinks: int) -> None:
        self.pool = BlockPool(blocks)
        self.sink_blocks = blocks_for(sinks)

    def next_key(self, sequence: Sequence, limit: int) -> bytes | None:
        """That of the first block that it has not filled, if a cached one could take its place."""
        index = sequence.computed // BLOCK_SIZE
        if sequence.salt is None or sequence.published < index or index >= limit // BLOCK_SIZE:
            return None
        return sequence.key(index)

    def reuse_prefix(self, sequence: Sequence, limit: int) -> None:
        """Skip over whatever is cached of its first `limit` tokens."""
        while (key := self.next_key(sequence, limit)) and (block := self.pool.find(key)):
            self.pool.share(block)
            if len(sequence.blocks) > sequence.published:
                self.pool.release(sequence.blocks.pop())
            sequence.blocks.append(block)
            sequence.published += 1
            sequence.computed = sequence.published * BLOCK_SIZE
            self.confirm(sequence, sequence.computed)

    def reserve(self, spans: list[tuple[Sequence, int]], copies: list[tuple[int, int]]) -> bool:
        """Make each sequence's slots writable up to its end, or else change nothing."""
        pool, missing, writers = self.pool, 0, []
        for sequence, end in spans:
            blocks, current = sequence.blocks, sequence.computed // BLOCK_SIZE
            if end > len(blocks) * BLOCK_SIZE:
                missing += blocks_for(end) - len(blocks)
            if current < len(blocks) and pool.references[blocks[current]] > 1:
                writers.append(blocks[current])
        if not (missing or writers):
            return True
        # The last holder of a shared block keeps it.
        missing += sum(
            min(writers.count(block), pool.references[block] - 1) for block in {*writers}
        )
        if missing > pool.available:
            return False
        for sequence, end in spans:
            blocks, current = sequence.blocks, sequence.computed // BLOCK_SIZE
            if current < len(blocks) and pool.references[blocks[current]] > 1:
                original, blocks[current] = blocks[current], pool.take()
                copies.append((original, blocks[current]))
                pool.release(original)
            blocks += [pool.take() for _ in range(blocks_for(end) - len(blocks))]
        return True

    def confirm(self, sequence: Sequence, sound: int) -> None:
        """Its first `sound` tokens have proved finite: publish blocks, and drop the unseen."""
        blocks = sequence.blocks
        while sequence.published < sound // BLOCK_SIZE and sequence.salt is not None:
            self.pool.publish(blocks[sequence.published], sequence.key(sequence.published))
            sequence.published += 1
        if sequence.window:
            unseen = max(sound - sequence.window + 1, 0) // BLOCK_SIZE
            for index in range(max(sequence.forgotten, self.sink_blocks), unseen):
                self.pool.release(blocks[index])
                blocks[index] = PADDING_BLOCK
            sequence.forgotten = max(sequence.forgotten, unseen)

    def trim(self, sequence: Sequence) -> None:
        """Give back the blocks of a draft that failed."""
        while len(sequence.blocks) > blocks_for(sequence.computed):
            self.pool.release(sequence.blocks.pop())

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
