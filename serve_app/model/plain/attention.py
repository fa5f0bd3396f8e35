"""Paged attention in plain torch, in float32: the reference that every kernel must match."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from serve_app.model.batch import HostBatch
from serve_app.model.config import BLOCK_SIZE
from serve_app.model.plain.cache import read


@dataclass(frozen=True)
class SequenceView:
    """The keys that one sequence's new tokens may look at."""

    rows: slice
    blocks: Tensor
    offsets: Tensor
    unseen: Tensor | None
    """[queries, keys]; None for a lone query, which sees every key listed."""
    sinks: int
    """How many of the first keys are sinks."""


def plan_attention(batch: HostBatch, sinks: int, device: torch.device) -> list[SequenceView]:
    return [_view(batch, index, sinks, device) for index in range(len(batch.lengths))]


def _view(batch: HostBatch, index: int, sinks: int, device: torch.device) -> SequenceView:
    rows = slice(int(batch.starts[index]), int(batch.starts[index + 1]))
    queries = batch.positions[rows, None]
    window, both_ways = batch.windows[index], batch.bidirectional[index]
    keys = np.arange(batch.lengths[index])
    if window:
        keys = keys[(keys > queries[0] - window) | (keys < sinks)]
    seen = (keys <= queries) | (np.maximum(keys, queries) < both_ways)
    if window:
        seen &= (keys > queries - window) | (keys < sinks)
    return SequenceView(
        rows=rows,
        blocks=torch.from_numpy(batch.block_tables[index, keys // BLOCK_SIZE]).to(device),
        offsets=torch.from_numpy(keys % BLOCK_SIZE).to(device),
        unseen=torch.from_numpy(~seen).to(device) if len(queries) > 1 else None,
        sinks=min(sinks, len(keys)) if window else 0,
    )


def attend(
    query: Tensor, sink_query: Callable[[], Tensor], kv: Tensor, plan: list[SequenceView]
) -> Tensor:
    """Attention for [tokens, heads, head_size]. Sinks are scored against `sink_query()`."""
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
