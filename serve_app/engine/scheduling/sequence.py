"""One run of tokens and the KV blocks that hold it."""

from array import array
from dataclasses import dataclass, field
from hashlib import blake2b

from serve_app.model.config import BLOCK_SIZE


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    salt: bytes | None
    """All that shapes its KV apart from the tokens; None if that KV must not be reused."""
    window: int = 0
    computed: int = 0
    """How many of the tokens have their KV, or will once the steps launched so far have run."""
    presumed: bool = False
    """Whether its last token only holds the place of one that is still on the device."""
    blocks: list[int] = field(default_factory=list)
    published: int = 0
    """Leading blocks already offered for reuse."""
    forgotten: int = 0
    """Leading blocks, sinks apart, that the window has left behind."""
    keys: list[bytes] = field(default_factory=list)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def key(self, index: int) -> bytes:
        """Identifies a full block by all up to its end. A collision takes about 2**128 tries."""
        while len(self.keys) <= index:
            start = len(self.keys) * BLOCK_SIZE
            before = self.keys[-1] if self.keys else self.salt or b""
            content = array("i", self.tokens[start : start + BLOCK_SIZE]).tobytes()
            self.keys.append(blake2b(before + content, digest_size=32).digest())
        return self.keys[index]
