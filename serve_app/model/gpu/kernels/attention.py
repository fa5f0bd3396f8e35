# mypy: allow-untyped-decorators
"""Attention straight from the paged cache, with a running softmax.

`best` is the highest score so far, `total` the sum of exp(score - best), and `mixed` the values
summed with those weights. Keys that no query of a tile sees are never read.
"""

import triton
import triton.language as tl

from serve_app.model.gpu import tiles as tile_format
from serve_app.model.gpu.kernels.cache import read

FIELDS = tl.constexpr(tile_format.FIELDS)
SINK_KEYS = tl.constexpr(16)
"""At least the largest `attention_sinks`."""
LOWEST = tl.constexpr(-1e30)
"""Finite, so that a query which has seen no key yet gives no NaN."""
TINY = tl.constexpr(1e-30)


@triton.jit
def _read_tile(tiles: tl.tensor, SINKS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's tile. It sees the keys below `sinks`, and those from `first` up to `end`."""
    tile = tiles + tl.program_id(0) * FIELDS
    row, table = tl.load(tile), tl.load(tile + 6)
    count, position = tl.load(tile + 1).to(tl.int32), tl.load(tile + 2).to(tl.int32)
    end, both_ways = tl.load(tile + 3).to(tl.int32), tl.load(tile + 4).to(tl.int32)
    window = tl.load(tile + 5).to(tl.int32)
    sinks = tl.where(window > 0, tl.minimum(end, SINKS), 0)
    first = tl.where(window > 0, tl.maximum(position - window + 1, sinks), 0)
    return row, count, position, both_ways, window, table, sinks, first, end


@triton.jit
def _absorb_for_one(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    seen: tl.tensor,
    best: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
) -> tuple[tl.tensor, ...]:
    scores = tl.where(seen, tl.sum(key.to(tl.float32) * query[None, :], 1), -float("inf"))
    higher = tl.maximum(best, tl.max(scores, 0))
    fade, weights = tl.exp(best - higher), tl.exp(scores - higher)
    mixed = mixed * fade + tl.sum(weights[:, None] * value.to(tl.float32), 0)
    return higher, total * fade + tl.sum(weights, 0), mixed


@triton.jit
def decode(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    INNER: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    SINKS: tl.constexpr,
    SCALE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Grid: tiles of one query, heads, splits of the keys.

    With `partials`, [tiles, heads, splits, LANES + 2], the state is left there for `merge`.
    """
    row, _, _, _, _, table, sinks, first, end = _read_tile(tiles, SINKS)
    head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    lanes = tl.arange(0, LANES)
    pair = queries + (row * HEADS + head) * 2 * HEAD + lanes
    best, total = tl.full([], LOWEST, tl.float32), tl.zeros([], tl.float32)
    mixed = tl.zeros([LANES], tl.float32)

    if (split == 0) & (sinks > 0):
        near = tl.load(pair + HEAD, mask=lanes < HEAD, other=0.0).to(tl.float32) * SCALE
        early = tl.arange(0, SINK_KEYS)
        sink_key = read(keys, tables + table, early, sinks, lanes, HEADS, HEAD, BLOCK)
        sink_value = read(values, tables + table, early, sinks, lanes, HEADS, HEAD, BLOCK)
        best, total, mixed = _absorb_for_one(
            near, sink_key, sink_value, early < sinks, best, total, mixed
        )

    query = tl.load(pair, mask=lanes < HEAD, other=0.0).to(tl.float32) * SCALE
    for start in range(first + split * KEYS, end, splits * KEYS):
        at = start + tl.arange(0, KEYS)
        key = read(keys, tables + table, at, end, lanes, HEADS, HEAD, BLOCK)
        value = read(values, tables + table, at, end, lanes, HEADS, HEAD, BLOCK)
        best, total, mixed = _absorb_for_one(query, key, value, at < end, best, total, mixed)

    if partials is None:
        result = (mixed / tl.maximum(total, TINY)).to(out.dtype.element_ty)
        target = out + row * (HEADS * HEAD + INNER) + head * HEAD
        tl.store(target + lanes, result, mask=lanes < HEAD)
    else:
        state = partials + ((tl.program_id(0) * HEADS + head) * splits + split) * (LANES + 2)
        tl.store(state + lanes, mixed)
        tl.store(state + LANES, best)
        tl.store(state + LANES + 1, total)


@triton.jit(do_not_specialize=["splits"])
def merge(
    partials: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    INNER: tl.constexpr,
    LANES: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Grid: tiles of one query, heads."""
    tile, head = tl.program_id(0), tl.program_id(1)
    lanes, split = tl.arange(0, LANES), tl.arange(0, MAX_SPLITS)
    used = split < splits
    states = partials + ((tile * HEADS + head) * splits + split) * (LANES + 2)
    best = tl.load(states + LANES, mask=used, other=LOWEST)
    fade = tl.exp(best - tl.max(best, 0))
    total = tl.sum(tl.load(states + LANES + 1, mask=used, other=0.0) * fade, 0)
    mixed = tl.load(states[:, None] + lanes[None, :], mask=used[:, None], other=0.0)
    result = tl.sum(mixed * fade[:, None], 0) / tl.maximum(total, TINY)
    target = out + tl.load(tiles + tile * FIELDS) * (HEADS * HEAD + INNER) + head * HEAD
    tl.store(target + lanes, result.to(out.dtype.element_ty), mask=lanes < HEAD)


@triton.jit
def _absorb_for_many(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    seen: tl.tensor,
    best: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    scores = tl.dot(query, tl.trans(key.to(query.dtype)), input_precision="ieee") * SCALE
    scores = tl.where(seen, scores, -float("inf"))
    higher = tl.maximum(best, tl.max(scores, 1))
    fade, weights = tl.exp(best - higher), tl.exp(scores - higher[:, None])
    value = value.to(query.dtype)
    mixed = tl.dot(weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee")
    return higher, total * fade + tl.sum(weights, 1), mixed


@triton.jit
def _causal(asking: tl.tensor, at: tl.tensor, both_ways: tl.tensor, end: tl.tensor) -> tl.tensor:
    before = (at[None, :] <= asking[:, None]) | (
        tl.maximum(at[None, :], asking[:, None]) < both_ways
    )
    return before & (at < end)[None, :]


@triton.jit
def prefill(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    INNER: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    SINKS: tl.constexpr,
    SCALE: tl.constexpr,
    KEYS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """Grid: tiles of up to QUERIES queries, heads."""
    row, count, position, both_ways, window, table, sinks, first, end = _read_tile(tiles, SINKS)
    head = tl.program_id(1)
    lanes, members = tl.arange(0, LANES), tl.arange(0, QUERIES)
    rows, asking = row + members, position + members
    present = (members < count)[:, None] & (lanes < HEAD)[None, :]
    pairs = queries + ((rows * HEADS + head) * 2 * HEAD)[:, None] + lanes[None, :]
    best, total = tl.full([QUERIES], LOWEST, tl.float32), tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, LANES], tl.float32)

    if sinks > 0:
        near = tl.load(pairs + HEAD, mask=present, other=0.0)
        early = tl.arange(0, SINK_KEYS)
        sink_key = read(keys, tables + table, early, sinks, lanes, HEADS, HEAD, BLOCK)
        sink_value = read(values, tables + table, early, sinks, lanes, HEADS, HEAD, BLOCK)
        visible = _causal(asking, early, both_ways, sinks)
        best, total, mixed = _absorb_for_many(
            near, sink_key, sink_value, visible, best, total, mixed, SCALE
        )

    query = tl.load(pairs, mask=present, other=0.0)
    too_old = tl.where(window > 0, asking - window, -1)
    for start in range(first, end, KEYS):
        at = start + tl.arange(0, KEYS)
        key = read(keys, tables + table, at, end, lanes, HEADS, HEAD, BLOCK)
        value = read(values, tables + table, at, end, lanes, HEADS, HEAD, BLOCK)
        seen = _causal(asking, at, both_ways, end) & (at[None, :] > too_old[:, None])
        best, total, mixed = _absorb_for_many(query, key, value, seen, best, total, mixed, SCALE)

    result = (mixed / tl.maximum(total, TINY)[:, None]).to(out.dtype.element_ty)
    targets = out + (rows * (HEADS * HEAD + INNER) + head * HEAD)[:, None] + lanes[None, :]
    tl.store(targets, result, mask=present)
