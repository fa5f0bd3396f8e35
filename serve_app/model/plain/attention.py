"""Paged attention in plain torch, in float32: the reference that every kernel must match."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from serve_app.model.batch import HostBatch
from serve_app.model.config import BLOCK_SIZE
from serve_app.model.plain.cache import read
from serve_app.model.transfer import upload


@dataclass(frozen=True)
class SequenceView:
    """One sequence's rows in the batch, the cache slots of its keys, and its attention mask."""

    rows: slice
    blocks: Tensor
    offsets: Tensor
    unseen: Tensor | None
    """[queries, keys], True where masked. None for a single query, which sees every listed key."""
    sinks: int
    """The number of leading keys that are attention sinks."""
    causal: bool
    """Whether the mask is the plain causal mask of a prompt with nothing cached."""


def plan_attention(
    batch: HostBatch,
    sinks: int,
    device: torch.device,
    origins: Tensor | None = None,
    sequences: Sequence[int] | None = None,
) -> list[SequenceView]:
    """Return each sequence's rows, KV slots and attention mask. `sequences` selects a subset."""
    sequences = range(len(batch.lengths)) if sequences is None else sequences
    keys = [_visible_keys(batch, index, sinks) for index in sequences]
    slots = _locate(batch, sequences, keys, device, origins)
    counts = [len(own) for own in keys]
    blocks = (slots // BLOCK_SIZE).split(counts)
    offsets = (slots % BLOCK_SIZE).split(counts)
    return [
        SequenceView(
            rows=slice(int(batch.starts[index]), int(batch.starts[index + 1])),
            blocks=blocks[place],
            offsets=offsets[place],
            unseen=_unseen(batch, index, keys[place], sinks, device),
            sinks=min(sinks, counts[place]) if batch.windows[index] else 0,
            causal=not (
                batch.positions[batch.starts[index]]
                or batch.windows[index]
                or batch.bidirectional[index]
            ),
        )
        for place, index in enumerate(sequences)
    ]


def _visible_keys(batch: HostBatch, index: int, sinks: int) -> np.ndarray:
    """Return the positions that at least one of a sequence's new tokens attends to."""
    keys = np.arange(batch.lengths[index])
    if window := batch.windows[index]:
        keys = keys[(keys > batch.positions[batch.starts[index]] - window) | (keys < sinks)]
    return keys


def _locate(
    batch: HostBatch,
    sequences: Sequence[int],
    keys: list[np.ndarray],
    device: torch.device,
    origins: Tensor | None,
) -> Tensor:
    """Return the KV slots of these sequences' keys, concatenated and uploaded in one copy."""
    owners = np.repeat(sequences, [len(own) for own in keys])
    positions = np.concatenate(keys)
    blocks = batch.block_tables[owners, positions // BLOCK_SIZE]
    slots = upload(blocks * BLOCK_SIZE + positions % BLOCK_SIZE, device)
    if origins is None or not len(batch.beams):
        return slots
    indirect = np.isin(owners, batch.beams) & (positions >= batch.prefixes[owners])
    return origins[slots].where(upload(indirect, device), slots)


def _unseen(
    batch: HostBatch, index: int, keys: np.ndarray, sinks: int, device: torch.device
) -> Tensor | None:
    queries = batch.positions[batch.starts[index] : batch.starts[index + 1], None]
    if len(queries) == 1:
        return None
    seen = (keys <= queries) | (np.maximum(keys, queries) < batch.bidirectional[index])
    if window := batch.windows[index]:
        seen &= (keys > queries - window) | (keys < sinks)
    return upload(~seen, device)


def attend(
    query: Tensor, sink_query: Callable[[], Tensor], kv: Tensor, plan: list[SequenceView]
) -> Tensor:
    """Compute attention for [tokens, heads, head_size] queries.

    The keys of attention sinks are scored against `sink_query()`: the same queries, rotated for a
    position that is capped at the model's context length.
    """
    sink_query = cache(sink_query)
    result = torch.empty_like(query)
    for view in plan:
        keys = read(kv[0], view.blocks, view.offsets).permute(1, 2, 0)
        values = read(kv[1], view.blocks, view.offsets).transpose(0, 1)
        scores = query[view.rows].transpose(0, 1) @ keys
        if view.sinks:
            near = sink_query()[view.rows].transpose(0, 1)
            scores[..., : view.sinks] = near @ keys[..., : view.sinks]
        scores *= query.shape[-1] ** -0.5
        if view.unseen is not None:
            scores.masked_fill_(view.unseen, -torch.inf)
        result[view.rows] = (scores.softmax(-1) @ values).transpose(0, 1)
    return result
