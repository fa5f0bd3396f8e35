"""A request as the scheduler sees it: sequences that share a prompt and advance together."""

from dataclasses import dataclass, field
from typing import NamedTuple

from serve_app.engine.messages import Request
from serve_app.engine.sequence import Sequence

SOFT_TOKEN = 0
"""Holds the place of each soft prompt embedding. The salt keeps it apart from a real token."""


class Job:
    """Positions count from the start of the soft prompt, whose length is `offset`."""

    def __init__(self, request: Request, offset: int, outputs: list[list[int]]) -> None:
        options = request.options
        self.request = request
        self.offset = offset
        self.prompt_end = offset + len(request.prompt)
        self.window = options.attention_window or 0
        # A scored token must not see itself, so the bidirectional part ends before it.
        unscored = min(request.score_from or len(request.prompt), len(request.prompt))
        self.bidirectional = offset + unscored if options.prefix_lm else 0
        salt = None if options.prefix_lm else repr((options.soft_prompt, self.window)).encode()
        prompt = [*[SOFT_TOKEN] * offset, *request.prompt]
        self.sequences = [Sequence(prompt + output, salt, self.window) for output in outputs]
        self.forked = False
        """Until then, the first sequence computes the prompt for all."""
        self.unreported = self._reported_positions()
        """Prompt positions whose logits are still to be read."""
        self.cached_tokens: int | None = None

    def _reported_positions(self) -> range:
        if self.request.return_logits:
            return range(self.offset, self.prompt_end)
        if self.request.score_from is not None:
            return range(self.offset + self.request.score_from - 1, self.prompt_end - 1)
        return range(0)

    @property
    def fork_point(self) -> int:
        """Each branch computes the last prompt token itself, and so has logits of its own."""
        return self.prompt_end - 1

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache, which holds no logits."""
        last = self.fork_point if len(self.sequences) > 1 else len(self.sequences[0].tokens) - 1
        return min(last, self.unreported.start) if self.unreported else last

    @property
    def outstanding_tokens(self) -> int:
        end = self.prompt_end + self.request.options.max_tokens
        prompt = max(self.prompt_end - self.sequences[0].computed, 0)
        return prompt + sum(end - len(sequence.tokens) for sequence in self.sequences)


@dataclass
class Chunk:
    """The next `count` tokens of a sequence, then a guess at what follows them."""

    sequence: Sequence
    count: int
    draft: list[int] = field(default_factory=list)


@dataclass
class Turn:
    """A job's share of one step."""

    job: Job
    chunks: list[Chunk]
    copies: list[tuple[int, int]] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(chunk.count for chunk in self.chunks)

    @property
    def complete(self) -> bool:
        """Whether every sequence reaches its end, and so gets a new token."""
        reaching = sum(chunk.count == chunk.sequence.pending for chunk in self.chunks)
        return reaching == len(self.job.sequences)


class Growth(NamedTuple):
    """A sequence after a complete turn: one from before it, by position, with more tokens."""

    parent: int
    tokens: list[int]
    ended: bool = False
