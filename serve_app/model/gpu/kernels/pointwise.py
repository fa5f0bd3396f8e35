# mypy: allow-untyped-decorators
"""The per-token kernels: LayerNorm, rotary, the KV write, merging split attention, and GELU.

The outputs of `add_and_norm` and `merge_and_activate` go to a matmul. If those kernels are given
the buffer `rounded`, they also write their output there in FP8.
"""

import triton
import triton.language as tl

from serve_app.model.gpu.kernels.attention import LOWEST, STATE_EXTRA, TINY
from serve_app.model.gpu.kernels.cache import piece_lanes, write
from serve_app.model.quantize import fp8

FP8_LARGEST = tl.constexpr(fp8.LARGEST)
FP8_SMALLEST_PEAK = tl.constexpr(fp8.SMALLEST_PEAK)


@triton.jit
def _fp8_scale(values: tl.tensor) -> tl.tensor:
    """Return the FP8 scale for `values`, or NaN if any of the values is NaN.

    `tl.max` ignores NaN, so the sum of `values - values` is added to propagate it.
    """
    peak = tl.maximum(tl.max(tl.abs(values)), FP8_SMALLEST_PEAK)
    return peak / FP8_LARGEST + tl.sum(values - values)


@triton.jit
def add_and_norm(
    hidden: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rounded: tl.tensor,
    scales: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    WRITES_OUT: tl.constexpr,
) -> None:
    """Add `update`, if given, to `hidden` in place, and apply LayerNorm. The grid is (tokens)."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    places, live = row * WIDTH + lanes, lanes < WIDTH
    x = tl.load(hidden + places, mask=live, other=0.0)
    if update is not None:
        x += tl.load(update + places, mask=live, other=0.0).to(tl.float32)
        tl.store(hidden + places, x, mask=live)
    centred = tl.where(live, x - tl.sum(x, 0) / WIDTH, 0.0)
    unit = centred / tl.sqrt(tl.sum(centred * centred, 0) / WIDTH + EPS)
    y = unit * tl.load(weight + lanes, mask=live, other=0.0)
    y = (y + tl.load(bias + lanes, mask=live, other=0.0)).to(out.dtype.element_ty)
    if WRITES_OUT:
        tl.store(out + places, y, mask=live)
    if rounded is not None:
        scale = _fp8_scale(y.to(tl.float32))
        tl.store(scales + row, scale)
        tl.store(rounded + places, (y.to(tl.float32) / scale).to(tl.float8e4nv), mask=live)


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
def rotate_and_store(
    fused: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    INNER: tl.constexpr,
    LANES: tl.constexpr,
    ROTARY: tl.constexpr,
    CONTEXT: tl.constexpr,
) -> None:
    """Apply the rotary embedding, and write the KV cache. The grid is (tokens, heads).

    `queries` is [tokens, heads, 2, LANES]: the usual query, then the query for attention sinks.
    Their dimensions are in the order in which attention reads the keys, and are padded with zeros.
    """
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    lanes = tl.arange(0, LANES)
    live = lanes < HEAD
    stored = queries.dtype.element_ty
    position, slot = tl.load(positions + row), tl.load(slots + row)
    angles = rotary + position * ROTARY
    sink_angles = rotary + tl.minimum(position, CONTEXT - 1) * ROTARY

    query = fused + row * (3 * HEADS * HEAD + INNER) + head * HEAD
    pair, order = queries + (row * HEADS + head) * 2 * LANES + lanes, piece_lanes(keys, 0, 1, LANES)
    tl.store(pair, _rotated(query, angles, order, HEAD, ROTARY).to(stored))
    tl.store(pair + LANES, _rotated(query, sink_angles, order, HEAD, ROTARY).to(stored))

    key = _rotated(query + HEADS * HEAD, angles, lanes, HEAD, ROTARY)
    value = tl.load(query + 2 * HEADS * HEAD + lanes, mask=live, other=0.0).to(tl.float32)
    write(keys, slot, head, key, lanes, HEADS, HEAD)
    write(values, slot, head, value, lanes, HEADS, HEAD)


@triton.jit
def _merged(
    states: tl.tensor,
    present: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    LANES: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Merge one token's partial attention results into its attention output, [heads, LANES].

    `states` points to the first of each attention head's `count` partial results. The loop reads
    STEP of them in each iteration.
    """
    lanes = tl.arange(0, LANES)
    best, total = tl.full(states.shape, LOWEST, tl.float32), tl.zeros(states.shape, tl.float32)
    mixed = tl.zeros([states.shape[0], LANES], tl.float32)
    for start in range(0, count, STEP):
        parts = start + tl.arange(0, STEP)
        at = states[:, None] + parts[None, :] * (HEADS * (LANES + STATE_EXTRA))
        used = present[:, None] & (parts < count)[None, :]
        bests = tl.load(at + LANES, mask=used, other=LOWEST)
        totals = tl.load(at + LANES + 1, mask=used, other=0.0)
        sums = tl.load(at[:, :, None] + lanes[None, None, :], mask=used[:, :, None], other=0.0)
        higher = tl.maximum(best, tl.max(bests, 1))
        fade, weights = tl.exp2(best - higher), tl.exp2(bests - higher[:, None])
        total = total * fade + tl.sum(totals * weights, 1)
        mixed = mixed * fade[:, None] + tl.sum(sums * weights[:, :, None], 1)
        best = higher
    return mixed / tl.maximum(total, TINY)[:, None]


@triton.jit
def _gelu(x: tl.tensor, TANH: tl.constexpr) -> tl.tensor:
    if TANH:
        # (1 + tanh z) / 2 is sigmoid 2z, and the constant is 2 sqrt(2 / pi).
        gate = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    return x * gate


@triton.jit
def merge_and_activate(
    fused: tl.tensor,
    partials: tl.tensor,
    merges: tl.tensor,
    out: tl.tensor,
    rounded: tl.tensor,
    scales: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    INNER: tl.constexpr,
    LANES: tl.constexpr,
    TOGETHER: tl.constexpr,
    UNITS: tl.constexpr,
    STEP: tl.constexpr,
    TANH: tl.constexpr,
    WRITES_OUT: tl.constexpr,
) -> None:
    """Merge decode attention's partial results, and apply GELU to the MLP's activations.

    Together they are the input of the fused out_proj and fc_out matmul.

    The grid is (tokens, slices of a row), and a slice has TOGETHER attention heads and UNITS of the
    MLP's units. A row with no partial results already has its attention in `out`, from prefill. FP8
    has one scale for a row, so it needs the whole row in one program.
    """
    row, share = tl.program_id(0).to(tl.int64), tl.program_id(1)
    start = row * (HEADS * HEAD + INNER)
    stored = out.dtype.element_ty
    heads, lanes = share * TOGETHER + tl.arange(0, TOGETHER), tl.arange(0, LANES)
    head_places = start + heads[:, None] * HEAD + lanes[None, :]
    live_heads = (heads < HEADS)[:, None] & (lanes < HEAD)[None, :]
    units = share * UNITS + tl.arange(0, UNITS)
    unit_places, live_units = start + HEADS * HEAD + units, units < INNER

    first_part, parts = tl.load(merges + 2 * row), tl.load(merges + 2 * row + 1).to(tl.int32)
    states = partials + (first_part * HEADS + heads) * (LANES + STATE_EXTRA)
    attended = _merged(states, heads < HEADS, parts, HEADS, LANES, STEP).to(stored)
    mlp = fused + row * (3 * HEADS * HEAD + INNER) + 3 * HEADS * HEAD
    x = tl.load(mlp + units, mask=live_units, other=0.0).to(tl.float32)
    activated = _gelu(x, TANH).to(stored)

    if WRITES_OUT:
        tl.store(out + head_places, attended, mask=live_heads & (parts > 0))
        tl.store(out + unit_places, activated, mask=live_units)
    if rounded is not None:
        prefilled = tl.load(out + head_places, mask=live_heads & (parts == 0), other=0.0)
        left = attended.to(tl.float32) + prefilled.to(tl.float32)
        right = activated.to(tl.float32)
        scale = tl.maximum(_fp8_scale(left), _fp8_scale(right), propagate_nan=tl.PropagateNan.ALL)
        tl.store(scales + row, scale)
        tl.store(rounded + head_places, (left / scale).to(tl.float8e4nv), mask=live_heads)
        tl.store(rounded + unit_places, (right / scale).to(tl.float8e4nv), mask=live_units)
