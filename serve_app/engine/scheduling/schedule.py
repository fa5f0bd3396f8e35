"""What the scheduler decides for one step."""

from dataclasses import dataclass, field
from typing import NamedTuple

from serve_app.engine.request_state import RequestState
from serve_app.engine.scheduling.sequences import Rows, Sequence


class Chunk(NamedTuple):
    """The positions of a sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int


class Prefill:
    """A request's chunks of tokens that the host has: its prompt, or all after a preemption."""

    def __init__(self, request: RequestState, chunks: list[Chunk]) -> None:
        self.request, self.chunks = request, chunks
        self.tokens = sum(chunk.end - chunk.start for chunk in chunks)
        reaching = sum(chunk.end == len(chunk.sequence.tokens) for chunk in chunks)
        self.complete = reaching == len(request.sequences)
        """Whether every sequence reaches its last token. The request then begins to decode."""
        self.sampled = self.complete and request.options.max_tokens > 0


@dataclass
class Schedule:
    decode_rows: Rows
    """The table's rows that compute one token, the one that they sampled last."""
    decodes: list[Sequence] = field(default_factory=list)
    """The sequences in those rows."""
    prefills: list[Prefill] = field(default_factory=list)
    drafts: dict[Sequence, list[int]] = field(default_factory=dict)
    """Guesses at what follows a sequence, which the step checks."""
    copies: list[tuple[int, int]] = field(default_factory=list)
    filling: set[bytes] = field(default_factory=set)
    """The hashes of the prompts' blocks that the step completes."""

    @property
    def tokens(self) -> int:
        """Drafts apart."""
        return len(self.decode_rows) + sum(prefill.tokens for prefill in self.prefills)

    @property
    def requests(self) -> list[RequestState]:
        decoding = dict.fromkeys(sequence.request for sequence in self.decodes)
        return [*decoding, *(prefill.request for prefill in self.prefills)]
