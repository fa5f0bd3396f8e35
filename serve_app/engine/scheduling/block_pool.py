"""The allocator of KV cache blocks, with reference counts and the prefix cache's index."""

from collections import OrderedDict

from serve_app.model.config import PADDING_BLOCK


class BlockPool:
    """The KV cache's blocks. Each block is in use, cached or empty.

    A block in use has a reference count. A cached block has no references, but can be found by its
    hash until it is evicted.
    """

    def __init__(self, blocks: int) -> None:
        self._empty = [block for block in reversed(range(blocks)) if block != PADDING_BLOCK]
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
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
            del self._block_of[self._key_of.pop(block)]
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
            if block in self._key_of:
                self._cached[block] = None
            else:
                self._empty.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Add a full block to the prefix cache under `key`, unless another block has that hash."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)
