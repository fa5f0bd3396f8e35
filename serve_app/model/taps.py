"""Applies a step's `Taps` to the residual stream: the interface, and its form in plain torch."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, Protocol, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serve_app.model.batch import HostBatch
from serve_app.model.residual import Edit, EditKind, Read
from serve_app.model.transfer import upload, upload_together

KINDS: tuple[EditKind, ...] = get_args(EditKind)

LARGEST_STATE = 1e16
"""The largest magnitude that an edit may leave in the residual stream.

Not far above it, LayerNorm's float32 sum of squares overflows, and the norm returns only its bias:
a result that is wrong but finite. An edit that overflows this limit is not made, and every row that
the step returns for its sequence is NaN. A NaN in the stream itself would reach earlier positions
through attention's zero weights, and so the KV blocks that other requests share.
"""

Integers = NDArray[np.int64]


class Tap(Protocol):
    """What the forward pass calls between layers."""

    stops: list[int]
    """The layers at which to call, in rising order. No block runs after the last of them."""
    last_rows: Tensor | None
    """The rows that the last block has to finish, or None for all."""

    def __call__(self, layer: int, hidden: Tensor, update: Tensor | None) -> None:
        """Add the previous block's `update` to `hidden`, edit it in place, and then read it."""

    def result(self, outputs: Tensor, batch: HostBatch) -> Tensor:
        """Return the batch's output rows, followed by the states that were read."""


class EditTable(NamedTuple):
    """A step's edits with one entry for each edited row, sorted by layer and then by row.

    The entries for one row of one layer are in the order in which they apply.
    """

    layers: Integers
    rows: Integers
    kinds: Integers
    """Indices into `KINDS`."""
    sources: Integers
    """Indices into `vectors`."""
    scales: NDArray[np.float32]
    vectors: NDArray[np.float32]

    @classmethod
    def of(cls, edits: list[Edit]) -> "EditTable":
        """Tabulate one or more edits."""
        layers, kinds, rows, vectors, scales = zip(*edits, strict=True)
        counts, held = (np.array([len(one) for one in arrays]) for arrays in (rows, vectors))
        owners = np.repeat(np.arange(len(edits)), counts)
        within = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        sources = (held.cumsum() - held)[owners] + within % held[owners]
        all_rows = np.concatenate(rows)
        order = np.lexsort((all_rows, np.array(layers)[owners]))
        owners = owners[order]
        return cls(
            np.array(layers)[owners],
            all_rows[order],
            np.array([KINDS.index(kind) for kind in kinds])[owners],
            sources[order],
            np.array(scales, np.float32)[owners],
            np.concatenate(vectors),
        )


def read_table(reads: list[Read]) -> tuple[Integers, Integers]:
    """Return the layer and the row of each state that a step reads, in the order of the result."""
    layers = np.array([read.layer for read in reads], np.int64)
    rows = [read.rows for read in reads]
    counts = np.array([len(own) for own in rows], np.int64)
    return layers.repeat(counts), np.concatenate([counts[:0], *rows])


def rows_to_finish(batch: HostBatch) -> Integers:
    """Return the rows that a step with taps returns from the last layer that it runs."""
    assert batch.taps is not None
    _, reads, depth = batch.taps
    if any(read.layer > depth for read in reads):
        raise ValueError(f"a step that stops at layer {depth} cannot read a later layer")
    read_rows = [read.rows for read in reads if read.layer == depth]
    return (
        np.union1d(batch.output_rows, np.concatenate(read_rows)) if read_rows else batch.output_rows
    )


class _Round(NamedTuple):
    """Edits of one kind at distinct rows of one layer, which can be applied together."""

    kind: EditKind
    rows: Tensor
    sources: Tensor
    scales: Tensor


class PlainTap:
    """The `Tap` of one step in plain torch, and the reference for the kernels.

    Its number of operations grows with the tapped layers, and not with the number of edits.
    """

    last_rows: Tensor | None

    def __init__(self, batch: HostBatch, width: int, device: torch.device) -> None:
        assert batch.taps is not None
        edits, reads, depth = batch.taps
        self._rounds: dict[int, list[_Round]] = defaultdict(list)
        if edits := [edit for edit in edits if edit.layer <= depth and len(edit.rows)]:
            self._place_edits(EditTable.of(edits), device)
            self._overflows = torch.zeros(len(batch.tokens), 1, device=device)
        layers, rows = read_table(reads)
        order = layers.argsort(kind="stable")
        arrays = [rows[order], len(batch.output_rows) + order, rows_to_finish(batch)]
        read_rows, places, self.last_rows = upload_together(arrays, device)
        self._reads = {
            int(layers[order[run.start]]): (read_rows[run], places[run])
            for run in _runs(layers[order])
        }
        self._result = torch.empty(len(batch.output_rows) + len(rows), width, device=device)
        self.stops = sorted({*self._rounds, *self._reads, depth})

    def _place_edits(self, table: EditTable, device: torch.device) -> None:
        index = np.arange(len(table.rows))
        repeats = (np.diff(table.layers, prepend=-1) == 0) & (np.diff(table.rows, prepend=-1) == 0)
        turns = index - np.maximum.accumulate(np.where(repeats, 0, index))
        keys = (table.layers * len(index) + turns) * len(KINDS) + table.kinds
        order = keys.argsort(kind="stable")
        rows, sources = upload_together([table.rows[order], table.sources[order]], device)
        scales = upload(table.scales[order, None], device)
        self._vectors = upload(table.vectors, device)
        for run in _runs(keys[order]):
            first = order[run.start]
            together = _Round(KINDS[table.kinds[first]], rows[run], sources[run], scales[run])
            self._rounds[int(table.layers[first])].append(together)

    def __call__(self, layer: int, hidden: Tensor, update: Tensor | None) -> None:
        if update is not None:
            hidden += update
        for kind, rows, sources, scales in self._rounds.get(layer, ()):
            states = hidden.index_select(0, rows)
            edited = _edited(kind, states, self._vectors.index_select(0, sources), scales)
            fits = edited.abs().amax(1, keepdim=True) <= LARGEST_STATE
            hidden.index_copy_(0, rows, edited.where(fits, states))
            self._overflows.index_add_(0, rows, (~fits).float())
        if layer in self._reads:
            rows, places = self._reads[layer]
            self._result.index_copy_(0, places, hidden.index_select(0, rows))

    def result(self, outputs: Tensor, batch: HostBatch) -> Tensor:
        self._result[: len(outputs)] = outputs
        if self._rounds:
            mark_overflows(self._result, self._overflows, batch)
        return self._result


def mark_overflows(result: Tensor, overflows: Tensor, batch: HostBatch) -> None:
    """Fill a step's result with NaN, in the rows of each sequence where an edit has overflowed.

    `overflows` is [tokens, 1], and is positive in the rows of such edits.
    """
    assert batch.taps is not None
    sequences = len(batch.lengths)
    owners = np.arange(sequences).repeat(np.diff(batch.starts))
    returned = np.concatenate([batch.output_rows, *(read.rows for read in batch.taps.reads)])
    of_tokens, of_result = upload_together([owners, owners[returned]], result.device)
    totals = overflows.new_zeros(sequences, 1).index_add_(0, of_tokens, overflows)
    result.masked_fill_(totals.index_select(0, of_result) > 0, torch.nan)


def _edited(kind: EditKind, states: Tensor, vectors: Tensor, scales: Tensor) -> Tensor:
    """Return the states after an edit of each. `vectors` is overwritten.

    A row's bits do not depend on the other rows. A matmul or a fused multiply-add would not promise
    that, since torch chooses their kernels by the tensors' sizes.
    """
    if kind == "remove":
        scales = -scales * (states * vectors).sum(1, keepdim=True)
    # Multiplying by zero keeps a NaN, which "set" must not hide from the engine.
    return vectors.mul_(scales).add_(states * 0 if kind == "set" else states)


def _runs(keys: Integers) -> Iterator[slice]:
    """Yield the slice of each run of equal keys. No key is negative."""
    bounds = np.flatnonzero(np.diff(keys, prepend=-1, append=-1))
    return (slice(start, stop) for start, stop in pairwise(bounds.tolist()))
