"""Decode steps over fixed buffers, so that each can be replayed as one CUDA graph.

Every new token is a row of its own. All rows write their keys before any attends, so drafts see
the tokens before them, and steps with drafts or short prompts use the same graphs as plain ones.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from serve_app.model.adapters.slots import Slots
from serve_app.model.batch import Batch, DeviceBatch, HostBatch
from serve_app.model.config import BLOCK_SIZE, MAX_POSITIONS, PADDING_BLOCK, blocks_for
from serve_app.model.gptj import GPTJ
from serve_app.model.gpu.device import Action
from serve_app.model.gpu.tiles import FIELDS, Plan, cut_tiles, idle_tiles
from serve_app.model.gpu.tuning import SINGLE_TOKENS

BUCKETS = (1, 2, 4, 8, *range(16, 64, 8), *range(64, 257, 16))
"""Rows in each graph. Beyond the last, a step is long enough to hide the cost of its launches."""

_MOST_PROMPT_READS = 256 * 256
"""Queries times keys. A row of its own reads all its keys, which only a short prompt can afford."""

_COLUMNS = ("tokens", "positions", "slots", "output_rows", "adapters")


class DecodeGraphs:
    """Graphs for steps of up to `most_rows` tokens. They hold the layers and nothing else."""

    def __init__(
        self, model: GPTJ, kv: Tensor, most_rows: int, capture: Callable[[Action], Action]
    ) -> None:
        self.buckets = BUCKETS[: bisect_left(BUCKETS, most_rows) + 1]
        self._rows = rows = self.buckets[-1]
        # Even lengths keep every section 16-byte aligned, which the kernels are compiled for.
        self._stride = stride = rows + rows % 2
        self._header = (len(_COLUMNS) + FIELDS) * stride
        # Block tables come last, so that only the part in use need be copied.
        size = self._header + rows * blocks_for(MAX_POSITIONS)
        self._staging = np.zeros(size, np.int64)
        self._inputs = torch.zeros(size, dtype=torch.int64, device=kv.device)
        self._hidden = torch.zeros(rows, model.backend.config.width, device=kv.device)

        columns, tiles = self._inputs[: self._header].split(
            [len(_COLUMNS) * stride, FIELDS * stride]
        )
        unused = {field.name: columns[:0] for field in fields(Batch)}
        self._batch: DeviceBatch = Batch(
            **unused | dict(zip(_COLUMNS, columns.split(stride), strict=True))
        )
        self._pad(0, rows)
        self._upload(self._header)
        tiles, tables = tiles.view(stride, FIELDS), self._inputs[self._header :]
        # The largest goes first, so that the others fit in the memory that it leaves.
        self._replays: dict[tuple[int, bool], Action] = {}
        self._adapted = False
        for bucket in reversed(self.buckets):
            plan = Plan(tiles[:bucket], tiles[:0], tables)
            # Steps with no adapter have graphs of their own, and so pay nothing for them.
            for slots in dict.fromkeys([model.adapters, None]):
                step = partial(self._step, model, kv, plan, bucket, slots)
                self._replays[bucket, slots is not None] = capture(step)

    def _step(self, model: GPTJ, kv: Tensor, plan: Plan, rows: int, slots: Slots | None) -> Tensor:
        adapt = slots.select(np.empty(0), self._batch.adapters[:rows]) if slots else None
        return model.transform(self._hidden[:rows], kv, self._batch, plan, adapt)

    def takes(self, batch: HostBatch) -> bool:
        new = np.diff(batch.starts)
        return (
            max(len(batch.tokens), len(batch.output_rows)) <= self._rows
            and self._header + batch.block_tables.size <= len(self._staging)
            and not len(batch.override_rows)
            and int((new * batch.lengths)[new > SINGLE_TOKENS].sum()) <= _MOST_PROMPT_READS
        )

    def load(self, batch: HostBatch) -> DeviceBatch:
        """Send a step to the device in one copy. The result has its tokens and output rows."""
        tokens, outputs = len(batch.tokens), len(batch.output_rows)
        self._adapted = bool(len(batch.adapters))
        for index, name in enumerate(_COLUMNS):
            self._write(index * self._stride, getattr(batch, name))
        self._write(len(_COLUMNS) * self._stride, cut_tiles(batch, 1, True))
        self._write(self._header, batch.block_tables)
        self._pad(tokens, self._bucket(tokens))
        self._upload(self._header + batch.block_tables.size)
        placed = self._batch
        return replace(
            placed, tokens=placed.tokens[:tokens], output_rows=placed.output_rows[:outputs]
        )

    def transform(self, hidden: Tensor) -> Tensor:
        """Run the layers for the loaded step. The result is overwritten by the next."""
        tokens, bucket = len(hidden), self._bucket(len(hidden))
        self._hidden[:tokens] = hidden
        if tokens < bucket:
            self._hidden[tokens:bucket].zero_()
        self._replays[bucket, self._adapted]()
        return self._hidden[:tokens]

    def _bucket(self, tokens: int) -> int:
        return self.buckets[bisect_left(self.buckets, tokens)]

    def _write(self, start: int, values: np.ndarray) -> None:
        self._staging[start : start + values.size] = values.ravel()

    def _pad(self, first: int, end: int) -> None:
        """Left alone, spare rows would write again to the slots of an earlier step."""
        slots = _COLUMNS.index("slots") * self._stride
        self._staging[slots + first : slots + end] = PADDING_BLOCK * BLOCK_SIZE
        self._write(len(_COLUMNS) * self._stride + first * FIELDS, idle_tiles(first, end))

    def _upload(self, size: int) -> None:
        # Through a pinned copy, so that the next step can be staged before this one is sent.
        staged = torch.from_numpy(self._staging[:size])
        self._inputs[:size].copy_(staged.pin_memory() if self._inputs.is_cuda else staged, True)
