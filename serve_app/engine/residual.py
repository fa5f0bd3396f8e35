"""A request's changes to the residual stream, and the hidden states that it collects from it.

Positions here count from the start of the soft prompt, if there is one.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from serve_app.engine.decoding.choices import Choice
from serve_app.model.residual import Edit
from serve_app.protocol.messages import Output, Request
from serve_app.protocol.residual import Change, LensTokens, Reading

Floats = NDArray[np.float32]


def layers_needed(request: Request, layers: int) -> int:
    """Return how many of the model's `layers` must run for a request.

    A request that wants only hidden states needs none past the deepest that it reads.
    """
    wants_the_end = (
        request.options.max_tokens
        or request.score_from is not None
        or request.return_logits
        or request.pooling
    )
    return layers if wants_the_end or not request.reading else max(request.reading.layers)


class Changes:
    """A request's interventions: as edits of a step's rows, and as part of its prefix cache keys.

    Two requests share KV up to the first position at which their tokens or their changes differ.
    """

    def __init__(self, request: Request, depth: int) -> None:
        self._changes: list[tuple[Change, NDArray[np.int64] | None]] = []
        self.everywhere: list[bytes] = []
        """A digest of each change that applies at every position."""
        self.marks: dict[int, bytes] = {}
        """Maps a position to a digest of the changes that name it."""
        for change in request.changes:
            if change.layer <= depth:
                self._add(change, request.soft_tokens)

    def _add(self, change: Change, soft_tokens: int) -> None:
        # The count records this change's order among those that apply everywhere.
        how = repr((len(self.everywhere), change.layer, change.kind, change.scale)).encode()
        digests = [_digest(how + vector.tobytes()) for vector in change.vectors]
        if change.positions is None:
            self._changes.append((change, None))
            self.everywhere += digests
            return
        positions = np.array(change.positions, np.int64) + soft_tokens
        self._changes.append((change, positions))
        for index, position in enumerate(positions.tolist()):
            own = digests[index % len(digests)]
            self.marks[position] = _digest(self.marks.get(position, b"") + own)

    def edits(self, start: int, end: int, first_row: int) -> Iterator[Edit]:
        """Yield the edits of positions `start` to `end`, which are the rows from `first_row` on."""
        for change, positions in self._changes:
            vectors = change.vectors
            if positions is None:
                rows = np.arange(first_row, first_row + end - start)
            else:
                inside = (start <= positions) & (positions < end)
                rows = positions[inside] + (first_row - start)
                vectors = vectors[inside] if len(vectors) > 1 else vectors
            if len(rows):
                yield Edit(change.layer, change.kind, rows, vectors, change.scale)


class StateReader:
    """Collects the hidden states that a request's `reading` names, or the lens's view of them."""

    def __init__(self, reading: Reading, soft_tokens: int, width: int) -> None:
        self.reading = reading
        self._width = width
        distinct, self._order = np.unique(
            np.array(reading.positions, np.int64), return_inverse=True
        )
        self.unread: list[int] = (distinct + soft_tokens).tolist()
        """The prompt positions that have not been scheduled yet, in ascending order."""
        self._chunks: list[Floats] = []
        self._lens_chunks: list[LensTokens] = []
        self._total: NDArray[np.float64] | float = 0.0
        """The sum of the states so far, for a mean. It is float64 to be independent of chunking."""
        self._new: dict[Choice, list[Floats]] = defaultdict(list)

    def end_within(self, states: int, end: int) -> int:
        """Return where a prefill chunk must stop, at most at `end`, to read at most `states`."""
        count = states // len(self.reading.layers)
        return min(end, self.unread[count]) if count < len(self.unread) else end

    def states_until(self, end: int) -> int:
        """Return the number of states that a prefill chunk up to `end` reads."""
        return bisect_left(self.unread, end) * len(self.reading.layers)

    def take_until(self, end: int) -> list[int]:
        """Remove and return the unread positions below `end`, for the step that computes them."""
        count = bisect_left(self.unread, end)
        taken, self.unread = self.unread[:count], self.unread[count:]
        return taken

    def add_prompt(self, states: Floats) -> None:
        """Record the states of the next prompt positions: [layers, positions, width]."""
        if self.reading.mean:
            self._total += states.sum(1, np.float64, keepdims=True)
        else:
            self._chunks.append(states.copy())

    def add_lens(self, tokens: LensTokens) -> None:
        self._lens_chunks.append(LensTokens(tokens.token_ids.copy(), tokens.logprobs.copy()))

    def add_new(self, choice: Choice, states: Floats) -> None:
        """Record the states that a choice's newest token was sampled from: [layers, 1, width]."""
        self._new[choice].append(states.copy())

    def report(self, choice: Choice, output: Output) -> None:
        """Write all that was collected into a choice's last output."""
        if self._lens_chunks:
            columns = zip(*self._lens_chunks, strict=True)
            output.lens = LensTokens(*(np.concatenate(own, 1)[:, self._order] for own in columns))
        elif self._chunks:
            output.prompt_states = np.concatenate(self._chunks, 1).take(self._order, 1)
        elif self.reading.positions:
            output.prompt_states = np.asarray(self._total / (self._order.max() + 1), np.float32)
        if self.reading.new_tokens:
            none = np.empty((len(self.reading.layers), 0, self._width), np.float32)
            output.new_states = np.concatenate([none, *self._new[choice]], 1)


def _digest(content: bytes) -> bytes:
    return blake2b(content, digest_size=32).digest()
