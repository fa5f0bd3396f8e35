"""The input of one step: the new tokens of every sequence, end to end, with no padding."""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from numpy.typing import NDArray

from serve_app.model.residual import Taps
from serve_app.model.transfer import upload, upload_together

Array = TypeVar("Array")


@dataclass(frozen=True, kw_only=True)
class Batch(Generic[Array]):
    """One step's tokens and attention metadata. All integers are int64.

    The engine builds a batch of numpy arrays, and the model reads a batch of tensors.

    A query at position p sees the key at position j when both of these hold:

    - j <= p, or both are below the sequence's `bidirectional` length;
    - its `window` is 0, or j > p - window, or j is one of the model's `sinks`.

    A sequence's new tokens are its last ones, so they end at position `length - 1`.
    """

    tokens: Array
    """[tokens]: the token ids."""
    positions: Array
    """[tokens]: each token's position in its sequence."""
    slots: Array
    """[tokens]: block * BLOCK_SIZE + offset, where each token's key and value are written."""
    starts: Array
    """[sequences + 1]: sequence i owns tokens starts[i] up to starts[i + 1]."""
    lengths: Array
    """[sequences]: each sequence's length, counting cached and new tokens."""
    bidirectional: Array
    """[sequences]: the length of the prefix whose tokens all attend to each other, or 0."""
    windows: Array
    """[sequences]: the size of the sliding attention window, or 0 for none."""
    groups: Array
    """[sequences]: adjacent sequences with the same number are one request's choices or beams."""
    prefixes: Array
    """[sequences]: how many leading positions have the same KV in every sequence of the group."""
    block_tables: Array
    """[sequences, blocks]: entry j // BLOCK_SIZE is the KV block of position j.

    An entry that no query attends to is the padding block."""
    output_rows: Array
    """[outputs]: the tokens whose hidden states are wanted."""
    override_rows: Array
    """[overrides]: the tokens whose embeddings are replaced, for soft prompts."""
    overrides: Array
    """[overrides, width]: the float32 embeddings that replace those of `override_rows`."""
    adapters: Array
    """[tokens]: each token's LoRA slot, or NO_ADAPTER. Empty if no token uses an adapter."""
    copies: Array
    """[copies, 2]: source and destination KV blocks, copied simultaneously before the step."""
    beams: Array
    """[beams]: the indices of the sequences that are beams.

    A beam shares the KV blocks of its group's prefix, and has its own blocks after that.
    """
    beam_parents: Array
    """[beams]: the beam whose history each beam continues, as an index into `beams`."""
    taps: Taps | None = None
    """The step's reads and edits of the residual stream. Their arrays stay on the host."""


HostBatch = Batch[NDArray[Any]]
DeviceBatch = Batch[torch.Tensor]


class Carried(NamedTuple):
    """Inputs of a batch that the previous step sampled, and that are still on the device.

    They let the engine launch a step before the host has read the previous step's results.
    """

    tokens: torch.Tensor
    """The tokens that the previous step sampled."""
    parent_offsets: torch.Tensor | None = None
    """Offsets to add to the batch's `beam_parents`."""
    rows: torch.Tensor | None = None
    """The indices of the batch's tokens that `tokens` replaces. None means all, in order."""
    beams: torch.Tensor | None = None
    """The indices of the beams that `parent_offsets` applies to. None means all, in order."""

    def fill_in(self, tokens: torch.Tensor) -> None:
        """Write the carried tokens into a batch's `tokens`, in place."""
        if self.rows is None:
            tokens.copy_(self.tokens)
        else:
            tokens.index_copy_(0, self.rows, self.tokens)

    def parents(self, known: torch.Tensor) -> torch.Tensor:
        """Return each beam's parent: `known` (the batch's `beam_parents`) plus the offsets."""
        if self.parent_offsets is None:
            return known
        if self.beams is None:
            return known + self.parent_offsets
        return known.index_add(0, self.beams, self.parent_offsets)


def to_device(batch: HostBatch, device: torch.device) -> DeviceBatch:
    integers = dict(vars(batch))
    overrides = upload(integers.pop("overrides"), device)
    taps = integers.pop("taps")
    placed = upload_together(list(integers.values()), device)
    return Batch(overrides=overrides, taps=taps, **dict(zip(integers, placed, strict=True)))
