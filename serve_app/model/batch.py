"""One packed step: the new tokens of every sequence, end to end, with no padding."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from numpy.typing import NDArray

from serve_app.model.transfer import upload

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


HostBatch = Batch[NDArray[Any]]
DeviceBatch = Batch[torch.Tensor]


def to_device(batch: HostBatch, device: torch.device) -> DeviceBatch:
    def move(array: NDArray[Any]) -> torch.Tensor:
        # Arrays that came through the object store are read-only, which torch warns about.
        owned = array if array.flags.carray else array.copy()
        return upload(torch.from_numpy(owned), device)

    return Batch(**{name: move(array) for name, array in vars(batch).items()})
