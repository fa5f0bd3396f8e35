"""What the scheduler gives each request in a step."""

from collections.abc import Iterable

from serve_app.engine.generation import Generation
from serve_app.engine.scheduling.sequence import Sequence


class Chunk:
    """The next `count` tokens of a sequence, then a guess at what follows them."""

    __slots__ = ("count", "draft", "end", "sequence")

    def __init__(self, sequence: Sequence, count: int) -> None:
        self.sequence, self.count, self.end = sequence, count, sequence.computed + count
        self.draft: list[int] = []


class Turn:
    """A generation's share of one step."""

    def __init__(self, generation: Generation, chunks: list[Chunk]) -> None:
        self.generation, self.chunks = generation, chunks
        self.tokens = reaching = 0
        for chunk in chunks:
            self.tokens += chunk.count
            reaching += chunk.end == len(chunk.sequence.tokens)
        self.complete = reaching == len(generation.sequences)
        """Whether every sequence reaches its end."""
        self.sampled = self.complete and generation.options.max_tokens > 0
        self.copies: list[tuple[int, int]] = []
        self.fills: Iterable[bytes] = ()
        """The keys of the prompt's blocks that it completes."""
