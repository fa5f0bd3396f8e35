"""A step's `Taps` on a CPU: one kernel call for each tapped layer, however many edits it has.

After a layer's weights have passed through the processor's caches, each call of numpy or torch is
slow. `PlainTap` makes enough of them to add a millisecond to a step.
"""

import ctypes
import struct
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serve_app.model.batch import HostBatch
from serve_app.model.taps import KINDS, LARGEST_STATE, mark_overflows, rows_to_finish
from serve_app.model.transfer import upload

_FIELDS = struct.Struct("PPqqqd")
"""The layout of `struct tap` in taps.c."""


class CompiledTap:
    """The `Tap` of one step, which calls the C function `run_taps`."""

    last_rows: Tensor | None

    def __init__(self, library: ctypes.CDLL, batch: HostBatch, width: int) -> None:
        assert batch.taps is not None
        edits, reads, depth = batch.taps
        self._run_taps = library.run_taps
        self._shape = (len(batch.tokens), width)
        self.last_rows = upload(rows_to_finish(batch), torch.device("cpu"))
        self._fields: dict[int, list[bytes]] = defaultdict(list)
        self._held: list[NDArray[Any]] = []
        """The arrays that the fields point into."""
        for layer, kind, rows, vectors, scale in edits:
            if layer <= depth:
                self._add(layer, KINDS.index(kind), rows, vectors, scale)
        end = len(batch.output_rows)
        self._result = np.empty((end + sum(len(read.rows) for read in reads), width), np.float32)
        for layer, rows in reads:
            start, end = end, end + len(rows)
            self._add(layer, len(KINDS), rows, self._result[start:end], 0)
        self._overflows = torch.zeros(len(batch.tokens), 1)
        self._overflowed = False
        self.stops = sorted({*self._fields, depth})

    def _add(
        self, layer: int, kind: int, rows: NDArray[Any], vectors: NDArray[Any], scale: float
    ) -> None:
        width = self._shape[1]
        if vectors.shape not in ((1, width), (len(rows), width)):
            raise ValueError(f"vectors of the shape {vectors.shape} do not fit their edit's rows")
        rows = np.ascontiguousarray(rows, np.int64)
        vectors = np.ascontiguousarray(vectors, np.float32)
        self._held += (rows, vectors)
        stride = width if len(vectors) > 1 else 0
        self._fields[layer].append(
            _FIELDS.pack(rows.ctypes.data, vectors.ctypes.data, kind, len(rows), stride, scale)
        )

    def __call__(self, layer: int, hidden: Tensor, update: Tensor | None) -> None:
        if update is not None:
            hidden += update
        if not (fields := self._fields.get(layer)):
            return
        if (hidden.dtype, hidden.shape, hidden.is_contiguous()) != (
            torch.float32,
            self._shape,
            True,
        ):
            raise ValueError("the hidden states do not belong to this step")
        overflowed = self._run_taps(
            b"".join(fields),
            len(fields),
            hidden.data_ptr(),
            *self._shape,
            LARGEST_STATE,
            self._overflows.data_ptr(),
        )
        if overflowed < 0:
            raise ValueError(f"a tap at layer {layer} names a row that this step does not have")
        self._overflowed |= overflowed > 0

    def result(self, outputs: Tensor, batch: HostBatch) -> Tensor:
        if len(self._result) > len(outputs):
            self._result[: len(outputs)] = outputs.numpy()
            outputs = torch.from_numpy(self._result)
        if self._overflowed:
            mark_overflows(outputs, self._overflows, batch)
        return outputs
