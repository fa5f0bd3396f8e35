# mypy: allow-untyped-decorators
"""The kernel that edits and reads the residual stream inside a CUDA graph."""

import triton
import triton.language as tl

from serve_app.model import taps

SET = tl.constexpr(taps.KINDS.index("set"))
REMOVE = tl.constexpr(taps.KINDS.index("remove"))
READ = tl.constexpr(len(taps.KINDS))
LARGEST_STATE = tl.constexpr(taps.LARGEST_STATE)


@triton.jit(do_not_specialize=["first_cell"])
def tap(
    hidden: tl.tensor,
    update: tl.tensor,
    table: tl.tensor,
    first_cell: tl.tensor,
    vectors: tl.tensor,
    overflows: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Add `update`, if given, to `hidden` in place, and run each row's edits and reads in order.

    The grid is (tokens). `GraphTap` describes `table`. This layer's cells start at `first_cell`.
    """
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    places, live = row * WIDTH + lanes, lanes < WIDTH
    x = tl.load(hidden + places, mask=live, other=0.0)
    if update is not None:
        x += tl.load(update + places, mask=live, other=0.0).to(tl.float32)
    cell = table + first_cell + row
    for entry in range(tl.load(cell), tl.load(cell + 1), 3):
        kind = tl.load(table + entry)
        vector = vectors + tl.load(table + entry + 1) * WIDTH + lanes
        if kind == READ:
            tl.store(vector, x, mask=live)
        else:
            scale = tl.load(table + entry + 2).to(tl.float32, bitcast=True)
            v = tl.load(vector, mask=live, other=0.0)
            factor = tl.where(kind == REMOVE, -scale * tl.sum(x * v, 0), scale)
            edited = tl.where(kind == SET, x * 0, x) + factor * v
            excess = tl.sum(tl.where(tl.abs(edited) <= LARGEST_STATE, 0.0, 1.0), 0)
            x = tl.where(excess > 0, x, edited)
            tl.store(overflows + row, excess, mask=excess > 0)
    tl.store(hidden + places, x, mask=live)
