"""The allocator of KV cache blocks, with reference counts and the prefix cache's index."""

from collections import OrderedDict

from serve_app.engine.prompt_readers import CACHED_ALTERNATIVES
from serve_app.model.config import BLOCK_SIZE, PADDING_BLOCK
from serve_app.protocol.messages import TokenScore

_NO_SCORES: list[TokenScore | None] = [None] * BLOCK_SIZE


class BlockPool:
    """The KV cache's blocks. Each block is in use, cached or empty.

    A block in use has a reference count. A cached block has no references, but can be found by its
    hashes until it is evicted. A hash stands for a whole block, or for its first few tokens. The
    scores of a block's tokens are kept and evicted with it.
    """

    def __init__(self, blocks: int) -> None:
        self._empty = [block for block in reversed(range(blocks)) if block != PADDING_BLOCK]
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._keys_of: dict[int, list[bytes]] = {}
        self._published: dict[int, int] = {}
        """Maps a block to the number of its leading tokens that can be found by a hash."""
        self._scores: dict[int, list[TokenScore | None]] = {}
        self.references: dict[int, int] = {}
        self.capacity = len(self._empty)

    @property
    def available(self) -> int:
        """The number of blocks that `take` can give: the empty and the cached."""
        return len(self._empty) + len(self._cached)

    def take(self) -> int:
        """Allocate an empty block, or else the least recently used cached block."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._cached.popitem(last=False)
            for key in self._keys_of.pop(block):
                del self._block_of[key]
            del self._published[block]
            self._scores.pop(block, None)
        self.references[block] = 1
        return block

    def share(self, block: int) -> None:
        """Add a reference to a block that is in use or cached."""
        if block != PADDING_BLOCK:
            self._cached.pop(block, None)
            self.references[block] = self.references.get(block, 0) + 1

    def release(self, block: int) -> None:
        """Drop one reference to a block.

        After the last, the block stays in the prefix cache if it was published, and is otherwise
        empty.
        """
        if block == PADDING_BLOCK:
            return
        self.references[block] -= 1
        if not self.references[block]:
            del self.references[block]
            if block in self._keys_of:
                self._cached[block] = None
            else:
                self._empty.append(block)

    def publish(self, block: int, key: bytes, tokens: int = BLOCK_SIZE) -> int:
        """Add a block's first `tokens` to the prefix cache, unless another block has their `key`.

        Returns the block that has the key.
        """
        if holder := self._block_of.get(key):
            return holder
        self._block_of[key] = block
        self._keys_of.setdefault(block, []).append(key)
        if tokens > self._published.get(block, 0):
            self._published[block] = tokens
        return block

    def published(self, block: int) -> int:
        """Return the number of a block's leading slots that must not be overwritten."""
        return self._published.get(block, 0)

    def scores(self, block: int) -> list[TokenScore | None]:
        """Return the score of each token in a published block, or None where it is not known."""
        return self._scores.get(block, _NO_SCORES)

    def keep_scores(self, block: int, scores: list[TokenScore | None]) -> None:
        """Store the scores of a published block's first tokens, where they add to what it has."""
        kept = self._scores.setdefault(block, _NO_SCORES.copy())
        for slot, (new, old) in enumerate(zip(scores, kept, strict=False)):
            if new and (old is None or len(new.top) > len(old.top)):
                kept[slot] = new.with_top(CACHED_ALTERNATIVES)

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)
