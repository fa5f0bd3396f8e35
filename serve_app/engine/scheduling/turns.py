"""What the scheduler gives each request in a step."""

from dataclasses import dataclass, field

from serve_app.engine.generation import Generation
from serve_app.engine.scheduling.sequence import Sequence


@dataclass
class Chunk:
    """The next `count` tokens of a sequence, then a guess at what follows them."""

    sequence: Sequence
    count: int
    draft: list[int] = field(default_factory=list)


@dataclass
class Turn:
    """A generation's share of one step."""

    generation: Generation
    chunks: list[Chunk]
    copies: list[tuple[int, int]] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(chunk.count for chunk in self.chunks)

    @property
    def complete(self) -> bool:
        """Whether every sequence reaches its end, and so gets a new token."""
        reaching = sum(chunk.count == chunk.sequence.pending for chunk in self.chunks)
        return reaching == len(self.generation.sequences)

    @property
    def sampled(self) -> bool:
        return self.complete and self.generation.options.max_tokens > 0
