# mypy: allow-untyped-decorators
"""Attention straight from the paged cache, with a running softmax. `tiles.py` plans the work.

`best` is the highest score so far, `total` the sum of exp(score - best), and `mixed` the values
summed with those weights. Keys that no query of a tile sees are never read.
"""

import triton
import triton.language as tl

from serve_app.model.gpu import tiles as tile_format
from serve_app.model.gpu.kernels.cache import locate, read

ROW, COUNT = tl.constexpr(tile_format.ROW), tl.constexpr(tile_format.COUNT)
POSITION, FIRST = tl.constexpr(tile_format.POSITION), tl.constexpr(tile_format.FIRST)
END, BIDIRECTIONAL = tl.constexpr(tile_format.END), tl.constexpr(tile_format.BIDIRECTIONAL)
WINDOW, TABLE = tl.constexpr(tile_format.WINDOW), tl.constexpr(tile_format.TABLE)
INDIRECT, FIELDS = tl.constexpr(tile_format.INDIRECT), tl.constexpr(tile_format.FIELDS)

SINK_KEYS = tl.constexpr(16)
"""At least the largest `attention_sinks`."""
STATE_EXTRA = tl.constexpr(4)
"""A partial result is `mixed`, then `best`, `total`, and padding to a multiple of 16 bytes."""
LOWEST = tl.constexpr(-1e30)
"""Finite, so that a query which has seen no key yet gives no NaN."""
TINY = tl.constexpr(1e-30)


@triton.jit
def _field(tile: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(tile + field).to(tl.int32)


@triton.jit
def _visible(tile: tl.tensor, SINKS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A tile sees the keys below `sinks`, and those from `first` up to `end`."""
    window, end = _field(tile, WINDOW), _field(tile, END)
    sinks = tl.where(window > 0, tl.minimum(end, SINKS), 0)
    oldest = tl.maximum(_field(tile, POSITION) - window + 1, sinks)
    return sinks, tl.where(window > 0, oldest, _field(tile, FIRST)), end


@triton.jit
def _read_both(
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    origins: tl.tensor,
    indirect: tl.tensor,
    at: tl.tensor,
    end: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The keys and values at the positions `at`, with zeros from `end` on."""
    live, lanes = at < end, tl.arange(0, LANES)
    slots = locate(table, at, live)
    if origins is not None:
        slots = tl.load(origins + slots, mask=live & (at >= indirect), other=slots)
    key = read(keys, slots, live, head, lanes, HEADS, HEAD)
    return key, read(values, slots, live, head, lanes, HEADS, HEAD)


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
def _attend_single(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tile: tl.tensor,
    tables: tl.tensor,
    origins: tl.tensor,
    merges: tl.tensor,
    partials: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    LANES: tl.constexpr,
    SINKS: tl.constexpr,
    SCALE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    split, splits = tl.program_id(1), tl.num_programs(1)
    row, table = tl.load(tile + ROW), tables + tl.load(tile + TABLE)
    sinks, first, end = _visible(tile, SINKS)
    indirect, lanes = _field(tile, INDIRECT), tl.arange(0, LANES)
    pair = queries + (row * HEADS + head) * 2 * HEAD + lanes
    best, total = tl.full([], LOWEST, tl.float32), tl.zeros([], tl.float32)
    mixed = tl.zeros([LANES], tl.float32)

    if (split == 0) & (sinks > 0):
        near = tl.load(pair + HEAD, mask=lanes < HEAD, other=0.0).to(tl.float32) * SCALE
        early = tl.arange(0, SINK_KEYS)
        sink_key, sink_value = _read_both(
            keys, values, table, origins, indirect, early, sinks, head, HEADS, HEAD, LANES
        )
        best, total, mixed = _absorb_for_one(
            near, sink_key, sink_value, early < sinks, best, total, mixed
        )

    query = tl.load(pair, mask=lanes < HEAD, other=0.0).to(tl.float32) * SCALE
    for start in range(first + split * KEYS, end, splits * KEYS):
        at = start + tl.arange(0, KEYS)
        key, value = _read_both(
            keys, values, table, origins, indirect, at, end, head, HEADS, HEAD, LANES
        )
        best, total, mixed = _absorb_for_one(query, key, value, at < end, best, total, mixed)

    part = (tl.load(merges + 2 * row) * HEADS + head) * 2 * splits + split
    state = partials + part * (LANES + STATE_EXTRA)
    tl.store(state + lanes, mixed)
    tl.store(state + LANES, best)
    tl.store(state + LANES + 1, total)


@triton.jit
def _attend_prefix(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tile: tl.tensor,
    tables: tl.tensor,
    merges: tl.tensor,
    partials: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    LANES: tl.constexpr,
    SCALE: tl.constexpr,
    KEYS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """Every query comes after the whole prefix, so there is no causal mask."""
    split, splits = tl.program_id(1), tl.num_programs(1)
    lanes, members = tl.arange(0, LANES), tl.arange(0, QUERIES)
    rows, present = tl.load(tile + ROW) + members, members < _field(tile, COUNT)
    table, end = tables + tl.load(tile + TABLE), _field(tile, END)
    pairs = queries + ((rows * HEADS + head) * 2 * HEAD)[:, None] + lanes[None, :]
    query = tl.load(pairs, mask=present[:, None] & (lanes < HEAD)[None, :], other=0.0)
    best, total = tl.full([QUERIES], LOWEST, tl.float32), tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, LANES], tl.float32)

    for start in range(split * KEYS, end, splits * KEYS):
        at = start + tl.arange(0, KEYS)
        key, value = _read_both(keys, values, table, None, 0, at, end, head, HEADS, HEAD, LANES)
        seen = (at < end)[None, :]
        best, total, mixed = _absorb_for_many(query, key, value, seen, best, total, mixed, SCALE)

    singles = tl.load(merges + 2 * rows, mask=present, other=0)
    parts = (singles * HEADS + head) * 2 * splits + splits + split
    states = partials + parts * (LANES + STATE_EXTRA)
    tl.store(states[:, None] + lanes[None, :], mixed, mask=present[:, None])
    tl.store(states + LANES, best, mask=present)
    tl.store(states + LANES + 1, total, mask=present)


@triton.jit(do_not_specialize=["prefix_tiles"])
def decode(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    origins: tl.tensor,
    merges: tl.tensor,
    partials: tl.tensor,
    prefix_tiles: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    LANES: tl.constexpr,
    SINKS: tl.constexpr,
    SCALE: tl.constexpr,
    KEYS: tl.constexpr,
    PREFIX_KEYS: tl.constexpr,
    PREFIX_QUERIES: tl.constexpr,
) -> None:
    """Grid: tiles times heads, splits of the keys. The first `prefix_tiles` are of prefixes.

    `partials` is [single tiles, heads, 2, splits, LANES + STATE_EXTRA]: a row's results from its
    own keys, then those from its group's prefix. With 0 PREFIX_QUERIES there are no prefix tiles.
    """
    index, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    tile = tiles + index * FIELDS
    busy = _field(tile, COUNT) > 0
    if busy & (index >= prefix_tiles):
        _attend_single(
            queries, keys, values, tile, tables, origins, merges, partials, head,
            HEADS, HEAD, LANES, SINKS, SCALE, KEYS,
        )  # fmt: skip
    if PREFIX_QUERIES > 0:  # noqa: SIM102  The outer test is made when the kernel is compiled.
        if busy & (index < prefix_tiles):
            _attend_prefix(
                queries, keys, values, tile, tables, merges, partials, head,
                HEADS, HEAD, LANES, SCALE, PREFIX_KEYS, PREFIX_QUERIES,
            )  # fmt: skip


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
    SINKS: tl.constexpr,
    SCALE: tl.constexpr,
    KEYS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """Grid: tiles of up to QUERIES queries, heads.

    A beam brings many tokens only when it is computed afresh, so no key is read indirectly.
    """
    tile, head = tiles + tl.program_id(0) * FIELDS, tl.program_id(1)
    table = tables + tl.load(tile + TABLE)
    window, both_ways = _field(tile, WINDOW), _field(tile, BIDIRECTIONAL)
    sinks, first, end = _visible(tile, SINKS)
    lanes, members = tl.arange(0, LANES), tl.arange(0, QUERIES)
    rows, asking = tl.load(tile + ROW) + members, _field(tile, POSITION) + members
    present = (members < _field(tile, COUNT))[:, None] & (lanes < HEAD)[None, :]
    pairs = queries + ((rows * HEADS + head) * 2 * HEAD)[:, None] + lanes[None, :]
    best, total = tl.full([QUERIES], LOWEST, tl.float32), tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, LANES], tl.float32)

    if sinks > 0:
        near = tl.load(pairs + HEAD, mask=present, other=0.0)
        early = tl.arange(0, SINK_KEYS)
        sink_key, sink_value = _read_both(
            keys, values, table, None, 0, early, sinks, head, HEADS, HEAD, LANES
        )
        visible = _causal(asking, early, both_ways, sinks)
        best, total, mixed = _absorb_for_many(
            near, sink_key, sink_value, visible, best, total, mixed, SCALE
        )

    query = tl.load(pairs, mask=present, other=0.0)
    too_old = tl.where(window > 0, asking - window, -1)
    for start in range(first, end, KEYS):
        at = start + tl.arange(0, KEYS)
        key, value = _read_both(keys, values, table, None, 0, at, end, head, HEADS, HEAD, LANES)
        seen = _causal(asking, at, both_ways, end) & (at[None, :] > too_old[:, None])
        best, total, mixed = _absorb_for_many(query, key, value, seen, best, total, mixed, SCALE)

    result = (mixed / tl.maximum(total, TINY)[:, None]).to(out.dtype.element_ty)
    targets = out + (rows * (HEADS * HEAD + INNER) + head * HEAD)[:, None] + lanes[None, :]
    tl.store(targets, result, mask=present)
