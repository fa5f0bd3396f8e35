"""One packed step: the new tokens of every sequence, end to end, with no padding."""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from numpy.typing import NDArray

from serve_app.model.transfer import upload, upload_together

Array = TypeVar("Array")


@dataclass(frozen=True, kw_only=True)
class Batch(Generic[Array]):
    """Integers are int64. The engine builds it from numpy arrays; the model reads tensors.

    A query at position p sees the key at position j when both of these hold:

    - j <= p, or both are below the sequence's `bidirectional` length;
    - its `window` is 0, or j > p - window, or j is one of the model's `sinks`.

    A sequence's new tokens are its last ones, so they end at position `length - 1`.
    """

    tokens: Array
    """[tokens]"""
    positions: Array
    """[tokens]"""
    slots: Array
    """[tokens]: block * BLOCK_SIZE + offset, where each token's key and value are written."""
    starts: Array
    """[sequences + 1]: sequence i owns tokens starts[i] up to starts[i + 1]."""
    lengths: Array
    """[sequences]: cached and new tokens together."""
    bidirectional: Array
    """[sequences]"""
    windows: Array
    """[sequences]"""
    groups: Array
    """[sequences]: neighbours with the same number are choices or beams of one request."""
    prefixes: Array
    """[sequences]: how many leading positions have the same KV in all of its group."""
    block_tables: Array
    """[sequences, blocks]: entry j // BLOCK_SIZE holds position j. Unseen ones are padding."""
    output_rows: Array
    """[outputs]: the tokens whose hidden states are wanted."""
    override_rows: Array
    """[overrides]: the tokens whose embeddings are replaced, for soft prompts."""
    overrides: Array
    """[overrides, width], float32."""
    adapters: Array
    """[tokens]: each one's adapter slot, or NO_ADAPTER. Empty if none has one."""
    copies: Array
    """[copies, 2]: source and destination blocks, copied at once before the step runs."""
    beams: Array
    """[beams]: the sequences that are beams. Past its prefix, each has blocks of its own."""
    beam_parents: Array
    """[beams]: whose history each one continues from this step on, as an index into `beams`."""


HostBatch = Batch[NDArray[Any]]
DeviceBatch = Batch[torch.Tensor]


class Carried(NamedTuple):
    """The part of a batch that the host does not know: the step before left it on the device."""

    tokens: torch.Tensor
    parent_offsets: torch.Tensor | None = None
    """To be added to the batch's `beam_parents`."""
    rows: torch.Tensor | None = None
    beams: torch.Tensor | None = None
    """Which of the batch's tokens and beams those two are for. None stands for all, in order."""

    def fill_in(self, tokens: torch.Tensor) -> None:
        if self.rows is None:
            tokens.copy_(self.tokens)
        else:
            tokens.index_copy_(0, self.rows, self.tokens)

    def parents(self, known: torch.Tensor) -> torch.Tensor:
        if self.parent_offsets is None:
            return known
        if self.beams is None:
            return known + self.parent_offsets
        return known.index_add(0, self.beams, self.parent_offsets)


def to_device(batch: HostBatch, device: torch.device) -> DeviceBatch:
    integers = dict(vars(batch))
    overrides = upload(integers.pop("overrides"), device)
    placed = upload_together(list(integers.values()), device)
    return Batch(overrides=overrides, **dict(zip(integers, placed, strict=True)))
