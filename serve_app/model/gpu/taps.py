"""A step's `Taps` in fixed buffers, so that one CUDA graph serves any edits and reads."""

import numpy as np
import torch
from torch import Tensor

from serve_app.model.batch import HostBatch
from serve_app.model.residual import Taps
from serve_app.model.taps import KINDS, EditTable, mark_overflows, read_table
from serve_app.model.transfer import pinned

MOST_VECTORS = 2048
"""The most vectors that a step in a graph may give in its edits and take in its reads, together."""
_ENTRIES_A_VECTOR = 16
_ENTRY = 3
"""The integers in an entry: its kind, its row of the vectors' buffer, and its scale's bits."""


class GraphTap:
    """The `Tap` for CUDA graphs: one kernel launch at every layer, which follows a table.

    The table starts with a cell for each row of each layer, which holds the place of that row's
    first entry. Its entries end where those of the next cell begin. An entry is an edit by a
    vector, or a read, which has the kind `len(KINDS)` and overwrites its vector with the state.
    """

    last_rows: Tensor | None = None

    def __init__(
        self,
        width: int,
        blocks: int,
        rows: int,
        device: torch.device,
        most_vectors: int = MOST_VECTORS,
    ) -> None:
        self.stops = list(range(blocks + 1))
        self._most_entries = _ENTRIES_A_VECTOR * most_vectors
        size = len(self.stops) * rows + 1 + _ENTRY * self._most_entries
        self._table = torch.zeros(size, dtype=torch.int32, device=device)
        self._vectors = torch.empty(most_vectors, width, device=device)
        self._overflows = torch.zeros(rows, 1, device=device)
        self._states = self._vectors[:0]

    def takes(self, taps: Taps) -> bool:
        """Return whether a step runs every block, and its taps fit in the buffers."""
        reads = sum(len(read.rows) for read in taps.reads)
        return (
            taps.depth == self.stops[-1]
            and reads + sum(len(edit.vectors) for edit in taps.edits) <= len(self._vectors)
            and reads + sum(len(edit.rows) for edit in taps.edits) <= self._most_entries
        )

    def load(self, taps: Taps, rows: int) -> None:
        """Upload the taps of a step that is padded to `rows` rows."""
        read_layers, read_rows = read_table(taps.reads)
        reads = len(read_rows)
        self._states = self._vectors[:reads]
        cells = read_layers * rows + read_rows
        entries = np.stack([np.full(reads, len(KINDS)), np.arange(reads), np.zeros(reads, int)], 1)
        if taps.edits:
            edits = EditTable.of(taps.edits)
            columns = (edits.kinds, reads + edits.sources, edits.scales.view(np.int32))
            cells = np.concatenate([edits.layers * rows + edits.rows, cells])
            entries = np.concatenate([np.stack(columns, 1), entries])
            _fill(self._vectors[reads:], edits.vectors)
        counts = np.bincount(cells + 1, minlength=len(self.stops) * rows + 1)
        starts = len(counts) + _ENTRY * counts.cumsum()
        in_order = entries[cells.argsort(kind="stable")]
        _fill(self._table, np.concatenate([starts, in_order.ravel()], dtype=np.int32))

    def __call__(self, layer: int, hidden: Tensor, update: Tensor | None) -> None:
        from triton import next_power_of_2

        from serve_app.model.gpu.kernels.taps import tap

        rows, width = hidden.shape
        if layer == 0:
            self._overflows.zero_()
        tap[(rows,)](
            hidden,
            update,
            self._table,
            layer * rows,
            self._vectors,
            self._overflows,
            WIDTH=width,
            LANES=next_power_of_2(width),
            num_warps=8,
        )

    def result(self, outputs: Tensor, batch: HostBatch) -> Tensor:
        result = torch.cat([outputs, self._states])
        mark_overflows(result, self._overflows[: len(batch.tokens)], batch)
        return result


def _fill(buffer: Tensor, values: np.ndarray) -> None:
    """Copy `values` to the start of a buffer on the device, with no wait."""
    source = pinned(torch.from_numpy(values), buffer.device)
    buffer[: len(values)].copy_(source, non_blocking=True)
