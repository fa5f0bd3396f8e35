"""CUDA graphs for decode steps, which read their inputs from fixed buffers.

Every new token is a row of its own. All rows write their KV before any row attends, so a draft
token sees the tokens before it. Steps with drafts or short prompts thus use the same graphs as
plain decode steps.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import fields, replace
from functools import cache, partial
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from serve_app.model.batch import Batch, DeviceBatch, HostBatch
from serve_app.model.config import MAX_POSITIONS, blocks_for
from serve_app.model.gptj import GPTJ
from serve_app.model.gpu.device import Action
from serve_app.model.gpu.taps import GraphTap
from serve_app.model.gpu.tiles import FIELDS, Plan, TileCutter
from serve_app.model.gpu.tuning import SINGLE_TOKENS
from serve_app.model.transfer import pinned

BUCKETS = (1, 2, 4, 8, *range(16, 64, 8), *range(64, 256, 16), *range(256, 1025, 32))
"""The row counts for which graphs are captured. A step is padded to the next of these."""

_MOST_PROMPT_READS = 256 * 256
"""The most queries times keys that a step's prompts may have and still use a graph.

In a graph each row reads all its keys separately, which only a short prompt can afford.
"""

_COLUMNS = ("tokens", "positions", "slots", "adapters")


class Variant(NamedTuple):
    """The key that selects a step's CUDA graph: its padded row count, and the features it uses.

    LoRA, shared prompts and taps have separate graphs, so that other steps do not run their
    kernels.
    """

    rows: int
    adapters: bool
    prefixes: bool
    """Whether the graph uses the decode tile for shared prompts, where that is a different tile."""
    taps: bool = False


def _tile_values(rows: int, spare_tiles: int) -> int:
    """Return the most integers that a graph's list of attention tiles (see `tiles.py`) can need.

    Each row has one tile of its own, and at most one prefix or sink tile. Splitting long tiles adds
    up to `spare_tiles` more.
    """
    return (2 * rows + spare_tiles) * FIELDS


@cache
def _layout(rows: int, spare_tiles: int) -> dict[str, int]:
    """Map each input's name to its offset in the buffer that all graphs read.

    A row whose inputs are all zero is padding: it writes its KV to the padding block and attends to
    nothing. The block tables come last, so that only the part in use need be copied.
    """
    sizes = dict.fromkeys(_COLUMNS, rows)
    sizes |= {"merges": 2 * rows, "count": 1, "tiles": _tile_values(rows, spare_tiles)}
    # Even lengths keep every input 16-byte aligned, which the kernels are compiled for.
    starts = accumulate((size + size % 2 for size in sizes.values()), initial=0)
    return dict(zip([*sizes, "tables"], starts, strict=True))


class DecodeGraphs:
    """The CUDA graphs for steps of up to `most_rows` tokens.

    They capture only the decoder layers. `variants` are captured at once. A graph with taps is
    captured when a step first needs it, since most servers never do.
    """

    def __init__(
        self,
        model: GPTJ,
        cutter: TileCutter,
        kv: Tensor,
        origins: Tensor,
        most_rows: int,
        capture: Callable[[Action], Action],
    ) -> None:
        self._model = model
        self._kv = kv
        self._origins = origins
        self._cutter = cutter
        self._prefixes_apart = cutter.decode_tile(True) != cutter.decode_tile(False)
        self.buckets = BUCKETS[: bisect_left(BUCKETS, most_rows) + 1]
        # Capture the largest graph first, so that the others fit in the memory that it frees.
        self.variants = [
            Variant(rows, adapters, prefixes)
            for rows, adapters, prefixes in product(
                self.buckets[::-1], (True, False), (True, False)
            )
            if (model.adapters or not adapters)
            and ((self._prefixes_apart and rows > 1) or not prefixes)
        ]
        self.loaded = largest = self.variants[0]
        # A row may be an output twice: once to be sampled, and once to be scored.
        size = max(self._layout(variant)["tables"] for variant in self.variants)
        size += largest.rows * (blocks_for(MAX_POSITIONS) + 2)
        self._inputs = torch.zeros(size, dtype=torch.int64, device=kv.device)
        self._hidden = torch.zeros(largest.rows, model.backend.config.width, device=kv.device)
        empty = self._inputs[:0]
        arrays = {field.name: empty for field in fields(Batch) if field.name != "taps"}
        self._no_batch: DeviceBatch = Batch(**arrays, taps=None)
        self.tap = GraphTap(model.backend.config.width, len(model.blocks), largest.rows, kv.device)
        self._capture = capture
        self._replays = {
            variant: capture(partial(self._run_layers, variant)) for variant in self.variants
        }

    def takes(self, batch: HostBatch) -> bool:
        """Return whether this batch can run in a graph."""
        if len(batch.tokens) > self.buckets[-1] or len(batch.override_rows):
            return False
        if batch.taps and not self.tap.takes(batch.taps):
            return False
        if len(batch.tokens) == len(batch.lengths):
            return True
        new = np.diff(batch.starts)
        return int((new * batch.lengths)[new > SINGLE_TOKENS].sum()) <= _MOST_PROMPT_READS

    def load(self, batch: HostBatch) -> DeviceBatch:
        """Upload a batch in one copy, and any taps in two more, and choose its graph.

        The returned batch has only the tokens, positions and output rows.
        """
        tokens = len(batch.tokens)
        tiles = self._cutter.cut(batch, prompts_apart=False)
        rows = self.buckets[bisect_left(self.buckets, tokens)]
        prefixes = tiles.shared and self._prefixes_apart
        self.loaded = Variant(rows, len(batch.adapters) > 0, prefixes, batch.taps is not None)
        if batch.taps:
            self.tap.load(batch.taps, rows)
        layout = self._layout(self.loaded)
        outputs = layout["tables"] + batch.block_tables.size
        end = outputs + len(batch.output_rows)

        staged = np.zeros(end, np.int64)
        for start, values in [
            *((layout[name], getattr(batch, name)) for name in _COLUMNS),
            (layout["merges"], tiles.merges),
            (layout["count"], np.array([len(tiles.decode)])),
            (layout["tiles"], tiles.decode),
            (layout["tables"], batch.block_tables),
            (outputs, batch.output_rows),
        ]:
            staged[start : start + values.size] = values.ravel()
        source = pinned(torch.from_numpy(staged), self._inputs.device)
        self._inputs[:end].copy_(source, non_blocking=True)
        placed = {name: self._inputs[layout[name] :][:tokens] for name in ("tokens", "positions")}
        placed["output_rows"] = self._inputs[outputs:end]
        given: dict[str, Any] = vars(self._no_batch) | placed
        return Batch(**given)

    @property
    def is_captured(self) -> bool:
        """Whether the loaded batch can be replayed."""
        return self.loaded in self._replays

    def capture(self, check: Callable[[], None]) -> None:
        """Capture the loaded batch's graph, and call `check`.

        If either raises, `replay` launches this variant's kernels without a graph from then on.
        """
        directly = partial(self._run_layers, self.loaded)
        try:
            self._replays[self.loaded] = self._capture(directly)
            check()
        except Exception:
            self._replays[self.loaded] = directly
            raise

    def replay(self, hidden: Tensor) -> Tensor:
        """Run the layers for the loaded batch. The next step overwrites the result."""
        result = self._hidden[: len(hidden)].copy_(hidden)
        self._replays[self.loaded]()
        return result

    def run_directly(self, hidden: Tensor) -> Tensor:
        """Do what `replay` does by launching the same kernels without a graph."""
        result = self._hidden[: len(hidden)].copy_(hidden)
        self._run_layers(self.loaded)
        return result

    def _layout(self, variant: Variant) -> dict[str, int]:
        return _layout(variant.rows, self._cutter.spare_tiles(variant.rows, variant.prefixes))

    def _run_layers(self, variant: Variant) -> None:
        rows = variant.rows
        tile = self._cutter.decode_tile(variant.prefixes)
        spare = self._cutter.spare_tiles(rows, variant.prefixes)
        inputs = {name: self._inputs[start:] for name, start in self._layout(variant).items()}
        columns = {name: inputs[name][:rows] for name in _COLUMNS}
        batch = replace(self._no_batch, **columns, taps=None)
        plan = Plan(
            prefill=self._inputs[:0],
            views=[],
            decode=inputs["tiles"][: _tile_values(rows, spare)].view(-1, FIELDS),
            decode_count=inputs["count"][:1],
            tile=tile,
            programs=rows + spare,
            parts=2 * rows + spare * tile.queries,
            merges=inputs["merges"][: 2 * rows],
            tables=inputs["tables"],
            origins=self._origins,
        )
        slots = self._model.adapters if variant.adapters else None
        adapt = slots.select(np.empty(0), batch.adapters) if slots else None
        tap = self.tap if variant.taps else None
        self._model.transform(self._hidden[:rows], self._kv, batch, plan, adapt, tap)
