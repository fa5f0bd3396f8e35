# mypy: allow-untyped-decorators
"""Products with int8 and int4 weights, which are widened on the chip, after they are read.

A row of weights is BYTES long, and each byte has PARTS values: 1 in int8, 2 in int4.
Rows are the grid's first axis: programs that share weights run together, and meet in the cache.
"""

import triton
import triton.language as tl

from serve_app.model.config import INT4_GROUP
from serve_app.model.quantize import int4

GROUP_BYTES = tl.constexpr(INT4_GROUP // 2)
ZERO = tl.constexpr(int4.ZERO)


@triton.jit
def _read_weights(
    weight: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    outputs: tl.tensor,
    at: tl.tensor,
    part: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BYTES: tl.constexpr,
    PARTS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """One part of the bytes `at`, and the inputs that it multiplies. int8 is yet to be scaled."""
    live = (outputs < OUTPUTS)[:, None] & (at < BYTES)[None, :]
    rows = outputs.to(tl.int64)[:, None]
    stored = tl.load(weight + rows * BYTES + at[None, :], mask=live, other=0)
    if PARTS == 1:
        values, inputs = stored.to(tl.float32), at
    else:
        groups = rows * (BYTES // GROUP_BYTES) + (at // GROUP_BYTES)[None, :]
        levels = (stored >> 4 * part & 15).to(tl.float32) - ZERO
        values = levels * tl.load(scale + groups, mask=live, other=0.0).to(tl.float32)
        if offset is not None:
            values += tl.load(offset + groups, mask=live, other=0.0).to(tl.float32)
        inputs = (at // GROUP_BYTES * 2 + part) * GROUP_BYTES + at % GROUP_BYTES
    return values, inputs


@triton.jit
def row_product(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    BYTES: tl.constexpr,
    PARTS: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Grid: rows, spans of outputs."""
    row = tl.program_id(0)
    outputs = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    sums = tl.zeros([SPAN, DEPTH], tl.float32)
    for start in range(0, BYTES, DEPTH):
        at = start + tl.arange(0, DEPTH)
        for part in tl.static_range(PARTS):
            weights, inputs = _read_weights(
                weight, scale, offset, outputs, at, part, OUTPUTS, BYTES, PARTS
            )
            piece = tl.load(x + row * BYTES * PARTS + inputs, mask=at < BYTES, other=0.0)
            sums += weights * piece.to(tl.float32)[None, :]
    live = outputs < OUTPUTS
    y = tl.sum(sums, 1)
    if PARTS == 1:
        y *= tl.load(scale + outputs, mask=live)
    y += tl.load(bias + outputs, mask=live)
    tl.store(out + row * OUTPUTS + outputs, y.to(out.dtype.element_ty), mask=live)


@triton.jit(do_not_specialize=["count"])
def tile_product(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    OUTPUTS: tl.constexpr,
    BYTES: tl.constexpr,
    PARTS: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Grid: tiles of ROWS of the `count` rows, spans of outputs."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    outputs = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    present = (rows < count)[:, None]
    sums = tl.zeros([ROWS, SPAN], tl.float32)
    for start in range(0, BYTES, DEPTH):
        at = start + tl.arange(0, DEPTH)
        for part in tl.static_range(PARTS):
            weights, inputs = _read_weights(
                weight, scale, offset, outputs, at, part, OUTPUTS, BYTES, PARTS
            )
            places = x + rows[:, None] * (BYTES * PARTS) + inputs[None, :]
            piece = tl.load(places, mask=present & (at < BYTES)[None, :], other=0.0)
            sums = tl.dot(piece, tl.trans(weights.to(piece.dtype)), sums, input_precision="ieee")
    live = outputs < OUTPUTS
    if PARTS == 1:
        sums *= tl.load(scale + outputs, mask=live)[None, :]
    y = sums + tl.load(bias + outputs, mask=live)[None, :]
    targets = out + rows[:, None] * OUTPUTS + outputs[None, :]
    tl.store(targets, y.to(out.dtype.element_ty), mask=present & live[None, :])


@triton.jit
def restore_int4(
    weight: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    BYTES: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Grid: spans of outputs, and of their bytes."""
    outputs = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    at = tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)
    live = (outputs < OUTPUTS)[:, None] & (at < BYTES)[None, :]
    for part in tl.static_range(2):
        values, inputs = _read_weights(weight, scale, offset, outputs, at, part, OUTPUTS, BYTES, 2)
        targets = out + outputs[:, None] * (2 * BYTES) + inputs[None, :]
        tl.store(targets, values.to(out.dtype.element_ty), mask=live)
