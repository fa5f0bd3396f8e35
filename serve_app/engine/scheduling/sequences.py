"""Sequences, and the table that holds the running sequences' state as arrays.

A step of a thousand sequences is scheduled and packed by indexing these arrays.
"""

from collections.abc import Iterable
from hashlib import blake2b
from itertools import count
from struct import Struct
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.engine.sampling.params import SAMPLING_PARAMS
from serve_app.model.config import BLOCK_SIZE, PADDING_BLOCK

if TYPE_CHECKING:
    from serve_app.engine.decoding.choices import Choice
    from serve_app.engine.request_state import RequestState

Rows = NDArray[np.int64]
_token_bytes = Struct("i").pack


class Constants(NamedTuple):
    """The `SequenceTable` columns that never change while a sequence runs.

    `RequestState` and `Batch` explain the fields. `beams` is the number of beams, or 0.
    """

    prompt_end: Rows
    max_length: Rows
    window: Rows
    bidirectional: Rows
    adapter_slot: Rows
    beams: Rows
    group: Rows
    prefix: Rows
    taps: Rows


class Sequence:
    """One choice or beam of a request: its prompt and what it has generated so far."""

    def __init__(
        self, state: "RequestState", index: int, tokens: list[int], choice: "Choice | None"
    ) -> None:
        self.state = state
        """The state of the request that the sequence belongs to."""
        self.index = index
        self.tokens = tokens
        """The tokens known on the host. One more may already be sampled on the device."""
        self.choice = choice
        """The sequence's text and unsent output, or None for a beam."""
        self.parent = index
        """For a beam, the index of the beam whose history it continues."""
        self.finished = False
        self.table: SequenceTable | None = None
        self.row = -1
        self.published = 0
        """The number of leading blocks that have been offered to the prefix cache."""
        self.dropped = 0
        """The number of leading blocks behind the attention window. All but sinks are freed."""
        self.hashes: list[bytes] = []
        self._token_hashes: dict[int, list[bytes]] = {}

    @property
    def computed(self) -> int:
        """The number of positions that have their KV, or will once the launched steps have run."""
        return int(self.table.computed[self.row]) if self.table else 0

    @property
    def blocks(self) -> list[int]:
        return self.table.blocks(self.row) if self.table else []

    def draw(self, generated: int) -> tuple[int, int, int]:
        """Return the (seed, choice index, position) that determines a token's sampling noise.

        The token is the one that follows `generated` generated tokens.
        """
        return (self.state.options.seed or 0, self.index, generated)

    def block_hash(self, index: int) -> bytes:
        """Return the prefix cache's key for a full block: a hash of all the tokens up to its end.

        The hash has 256 bits, so finding a collision takes about 2**128 tries.
        """
        while len(self.hashes) <= index:
            start = len(self.hashes) * BLOCK_SIZE
            hasher = self._hasher(len(self.hashes))
            hasher.update(b"".join(self._contents(start, start + BLOCK_SIZE)))
            self.hashes.append(hasher.digest())
        return self.hashes[index]

    def token_hashes(self, index: int) -> list[bytes]:
        """Return the prefix cache's key for each prefix of the prompt that ends in a block.

        If the prompt fills the block, the last key is its `block_hash`.
        """
        if index not in self._token_hashes:
            hashes = self._token_hashes[index] = []
            start = index * BLOCK_SIZE
            hasher = self._hasher(index)
            for content in self._contents(start, min(start + BLOCK_SIZE, self.state.prompt_end)):
                hasher.update(content)
                hashes.append(hasher.digest())
        return self._token_hashes[index]

    def _hasher(self, index: int) -> blake2b:
        """Return a hash that has read all that comes before a block."""
        before = self.block_hash(index - 1) if index else self.state.cache_salt or b""
        return blake2b(before, digest_size=32)

    def _contents(self, start: int, end: int) -> Iterable[bytes]:
        """Return the bytes to hash for each position: its token, and a digest of any changes."""
        tokens = self.tokens[start:end]
        marks = self.state.changes.marks if self.state.changes else None
        if not marks:
            return map(_token_bytes, tokens)
        # A negative id says that a digest follows, so no other tokens have the same bytes.
        return (
            _token_bytes(~token) + marks[position] if position in marks else _token_bytes(token)
            for position, token in enumerate(tokens, start)
        )


class SequenceTable:
    """The state of the admitted sequences as arrays, with a row for each. It grows as needed."""

    def __init__(self) -> None:
        self.sequences: NDArray[Any] = np.empty(0, object)
        self._constants = np.zeros((len(Constants._fields), 0), np.int64)
        self.constants = Constants(*self._constants)
        self.sampling = np.zeros(0, SAMPLING_PARAMS)
        self.computed = np.zeros(0, np.int64)
        self.block_counts = np.zeros(0, np.int64)
        self.block_tables = np.full((0, 1), PADDING_BLOCK, np.int64)
        self._free_rows: list[int] = []
        self._groups = count()

    def add(self, state: "RequestState") -> None:
        """Give a row to each of a request's sequences."""
        prefix = state.fork_point if len(state.sequences) > 1 else 0
        constants = (
            state.prompt_end,
            state.max_length,
            state.window,
            state.bidirectional,
            state.adapter_slot,
            state.branches if state.beam_search else 0,
            next(self._groups),
            prefix,
            state.taps,
        )
        for sequence in state.sequences:
            if not self._free_rows:
                self._add_rows()
            sequence.table = self
            sequence.row = self._free_rows.pop()
            self.sequences[sequence.row] = sequence
            self._constants[:, sequence.row] = constants
            self.sampling[sequence.row] = state.sampling_params

    def remove(self, sequence: Sequence) -> None:
        row = sequence.row
        self.block_tables[row, : self.block_counts[row]] = PADDING_BLOCK
        self.computed[row] = self.block_counts[row] = 0
        self.sequences[row] = sequence.table = None
        self._free_rows.append(row)

    def constants_of(self, rows: Rows) -> Constants:
        return Constants(*self._constants.take(rows, axis=1))

    def blocks(self, row: int) -> list[int]:
        blocks: list[int] = self.block_tables[row, : self.block_counts[row]].tolist()
        return blocks

    def set_blocks(self, row: int, start: int, blocks: list[int]) -> None:
        """Replace a row's blocks from index `start` on."""
        end = start + len(blocks)
        self._widen(end)
        self.block_tables[row, start:end] = blocks
        self.block_tables[row, end : self.block_counts[row]] = PADDING_BLOCK
        self.block_counts[row] = end

    def append_blocks(self, rows: Rows, blocks: list[int]) -> None:
        """Append one of `blocks` to each of the rows."""
        counts = self.block_counts[rows]
        self._widen(int(counts.max()) + 1)
        self.block_tables[rows, counts] = blocks
        self.block_counts[rows] = counts + 1

    def _add_rows(self) -> None:
        old = len(self.sequences)
        more = max(old, 16)

        def longer(column: NDArray[Any], fill: Any = 0) -> NDArray[Any]:
            return np.concatenate([column, np.full((more, *column.shape[1:]), fill, column.dtype)])

        self.sequences = longer(self.sequences, None)
        self._constants = np.pad(self._constants, [(0, 0), (0, more)])
        self.constants, self.sampling = Constants(*self._constants), longer(self.sampling)
        self.computed, self.block_counts = longer(self.computed), longer(self.block_counts)
        self.block_tables = longer(self.block_tables, PADDING_BLOCK)
        self._free_rows += reversed(range(old, old + more))

    def _widen(self, blocks: int) -> None:
        if blocks > (width := self.block_tables.shape[1]):
            more = [(0, 0), (0, max(blocks, 2 * width) - width)]
            self.block_tables = np.pad(self.block_tables, more, constant_values=PADDING_BLOCK)
