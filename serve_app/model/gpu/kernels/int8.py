# mypy: allow-untyped-decorators
"""Products with int8 weights, which are widened on the chip so that memory is read in 8 bits.

Rows are the grid's first axis: programs that share weights run together, and meet in the cache.
"""

import triton
import triton.language as tl


@triton.jit
def _read_weights(
    weight: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    live = (outputs < OUTPUTS)[:, None] & (inputs < INPUTS)[None, :]
    places = outputs.to(tl.int64)[:, None] * INPUTS + inputs[None, :]
    return tl.load(weight + places, mask=live, other=0)


@triton.jit
def row_product(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Grid: rows, spans of outputs."""
    row = tl.program_id(0)
    outputs = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    sums = tl.zeros([SPAN, DEPTH], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        inputs = start + tl.arange(0, DEPTH)
        piece = tl.load(x + row * INPUTS + inputs, mask=inputs < INPUTS, other=0.0)
        weights = _read_weights(weight, outputs, inputs, OUTPUTS, INPUTS)
        sums += weights.to(tl.float32) * piece.to(tl.float32)[None, :]
    live = outputs < OUTPUTS
    y = tl.sum(sums, 1) * tl.load(scale + outputs, mask=live) + tl.load(bias + outputs, mask=live)
    tl.store(out + row * OUTPUTS + outputs, y.to(out.dtype.element_ty), mask=live)


@triton.jit(do_not_specialize=["count"])
def tile_product(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Grid: tiles of ROWS of the `count` rows, spans of outputs."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    outputs = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    present = (rows < count)[:, None]
    sums = tl.zeros([ROWS, SPAN], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        inputs = start + tl.arange(0, DEPTH)
        places = x + rows[:, None] * INPUTS + inputs[None, :]
        piece = tl.load(places, mask=present & (inputs < INPUTS)[None, :], other=0.0)
        weights = _read_weights(weight, outputs, inputs, OUTPUTS, INPUTS).to(piece.dtype)
        sums = tl.dot(piece, tl.trans(weights), sums, input_precision="ieee")
    live = outputs < OUTPUTS
    y = sums * tl.load(scale + outputs, mask=live)[None, :]
    y += tl.load(bias + outputs, mask=live)[None, :]
    targets = out + rows[:, None] * OUTPUTS + outputs[None, :]
    tl.store(targets, y.to(out.dtype.element_ty), mask=present & live[None, :])
