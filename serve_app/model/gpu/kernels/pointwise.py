# mypy: allow-untyped-decorators
"""The work on one token at a time: LayerNorm, and rotary with the KV write and GELU."""

import triton
import triton.language as tl

from serve_app.model.gpu.kernels.cache import write


@triton.jit
def layer_norm(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Grid: tokens."""
    start = tl.program_id(0).to(tl.int64) * WIDTH
    lanes = tl.arange(0, LANES)
    live = lanes < WIDTH
    x = tl.load(hidden + start + lanes, mask=live, other=0.0)
    centred = tl.where(live, x - tl.sum(x, 0) / WIDTH, 0.0)
    unit = centred / tl.sqrt(tl.sum(centred * centred, 0) / WIDTH + EPS)
    y = unit * tl.load(weight + lanes, mask=live) + tl.load(bias + lanes, mask=live)
    tl.store(out + start + lanes, y.to(out.dtype.element_ty), mask=live)


@triton.jit
def _rotated(
    head: tl.tensor, angles: tl.tensor, lanes: tl.tensor, HEAD: tl.constexpr, ROTARY: tl.constexpr
) -> tl.tensor:
    turns = lanes < ROTARY
    x = tl.load(head + lanes, mask=lanes < HEAD, other=0.0).to(tl.float32)
    partner = tl.load(head + (lanes ^ 1), mask=turns, other=0.0).to(tl.float32)
    cos = tl.load(angles + lanes // 2, mask=turns, other=1.0)
    sin = tl.load(angles + ROTARY // 2 + lanes // 2, mask=turns, other=0.0)
    return x * cos + tl.where(lanes % 2 == 0, -partner, partner) * sin


@triton.jit
def rotate_store_activate(
    fused: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    INNER: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    ROTARY: tl.constexpr,
    CONTEXT: tl.constexpr,
    UNITS: tl.constexpr,
    TANH: tl.constexpr,
) -> None:
    """Grid: tokens, heads. Each program also activates UNITS of the MLP's units into `out`.

    `queries` is [tokens, heads, 2, HEAD]: the query, then the one that sinks are scored against.
    """
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    lanes = tl.arange(0, LANES)
    live = lanes < HEAD
    stored = out.dtype.element_ty
    position, slot = tl.load(positions + row), tl.load(slots + row)
    angles = rotary + position * ROTARY
    sink_angles = rotary + tl.minimum(position, CONTEXT - 1) * ROTARY
    token = fused + row * (3 * HEADS * HEAD + INNER)

    query = token + head * HEAD
    pair = queries + (row * HEADS + head) * 2 * HEAD + lanes
    tl.store(pair, _rotated(query, angles, lanes, HEAD, ROTARY).to(stored), mask=live)
    tl.store(pair + HEAD, _rotated(query, sink_angles, lanes, HEAD, ROTARY).to(stored), mask=live)

    key = _rotated(query + HEADS * HEAD, angles, lanes, HEAD, ROTARY)
    value = tl.load(query + 2 * HEADS * HEAD + lanes, mask=live, other=0.0).to(tl.float32)
    write(keys, slot, key, lanes, HEADS, HEAD, BLOCK)
    write(values, slot, value, lanes, HEADS, HEAD, BLOCK)

    units = head * UNITS + tl.arange(0, UNITS)
    x = tl.load(token + 3 * HEADS * HEAD + units, mask=units < INNER, other=0.0).to(tl.float32)
    if TANH:
        # (1 + tanh z) / 2 is sigmoid 2z, and the constant is 2 sqrt(2 / pi).
        gate = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    target = out + row * (HEADS * HEAD + INNER) + HEADS * HEAD + units
    tl.store(target, (x * gate).to(stored), mask=units < INNER)
