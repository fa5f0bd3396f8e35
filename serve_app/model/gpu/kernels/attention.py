# mypy: allow-untyped-decorators, disable-error-code="assignment"
"""Paged attention with an online softmax, for decode and prefill. `tiles.py` plans the work.

`best` is the highest score so far, `total` the sum of 2**(score - best), and `mixed` the values
summed with those weights. SCALE therefore includes log2(e). An int8 cache's scales are applied to
the scores and the softmax weights, which are far fewer than the cache's values. Keys that no query
of a tile attends to are never read.

HEAD is the size of an attention head, and LANES is that size padded to a power of two. The head
dimension is multiplied whole if PIECES is 1, and in two halves if PIECES is 2.
"""

import triton
import triton.language as tl

from serve_app.model.gpu import tiles as tile_format
from serve_app.model.gpu.kernels.cache import locate, piece_lanes, read, read_scales

ROW, COUNT = tl.constexpr(tile_format.ROW), tl.constexpr(tile_format.COUNT)
POSITION, FIRST = tl.constexpr(tile_format.POSITION), tl.constexpr(tile_format.FIRST)
END, BIDIRECTIONAL = tl.constexpr(tile_format.END), tl.constexpr(tile_format.BIDIRECTIONAL)
WINDOW, TABLE = tl.constexpr(tile_format.WINDOW), tl.constexpr(tile_format.TABLE)
INDIRECT, PART = tl.constexpr(tile_format.INDIRECT), tl.constexpr(tile_format.PART)
OF_SINKS, FIELDS = tl.constexpr(tile_format.OF_SINKS), tl.constexpr(tile_format.FIELDS)

STATE_EXTRA = tl.constexpr(4)
"""The floats after `mixed` in a partial result: `best`, `total`, and padding to 16 bytes."""
LOWEST = tl.constexpr(-1e30)
"""The initial `best`. It is finite, so that a query which has seen no key yet gives no NaN."""
TINY = tl.constexpr(1e-30)
HEADROOM = tl.constexpr(64.0)
"""A factor on int8 values' scales, so that a scale times a weight does not underflow float16."""


@triton.jit
def _field(tile: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(tile + field).to(tl.int32)


@triton.jit
def _read_queries(
    starts: tl.tensor, present: tl.tensor, PIECES: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Load a tile's queries, cut along the head dimension into PIECES [queries, LANES / PIECES].

    `rotate_and_store` has already put their dimensions in the order in which the keys are read.
    """
    pieces = ()
    for piece in tl.static_range(PIECES):
        lanes = piece * (LANES // PIECES) + tl.arange(0, LANES // PIECES)
        pieces += (tl.load(starts[:, None] + lanes[None, :], mask=present[:, None], other=0.0),)
    return pieces


@triton.jit
def _add_product(sums: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return sums + a @ b. A single row is multiplied without the tensor cores."""
    if a.shape[0] == 1:
        sums += tl.sum(tl.trans(a).to(tl.float32) * b.to(tl.float32), 0)[None, :]
    else:
        sums = tl.dot(a.to(b.dtype), b, sums, input_precision="ieee")
    return sums


@triton.jit
def _empty_state(
    QUERIES: tl.constexpr, TOTALS: tl.constexpr, PIECES: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the online softmax's initial state: `best`, `total`, and `mixed` in PIECES slices.

    TOTALS is 1, or the number of keys in an iteration. In that case each key has its own column of
    `total`, which takes registers but saves a sum across warps in every iteration.
    """
    best, total = tl.full([QUERIES], LOWEST, tl.float32), tl.zeros([QUERIES, TOTALS], tl.float32)
    mixed = ()
    for _ in tl.static_range(PIECES):
        mixed += (tl.zeros([QUERIES, LANES // PIECES], tl.float32),)
    return best, total, mixed


@triton.jit
def _absorb(
    state: tl.tensor,
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    seen: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    LANES: tl.constexpr,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Update the online softmax's `state` with the keys and values at these KV slots.

    `seen` is the attention mask, which is true where a query attends to a key.
    """
    best, total, mixed = state
    PIECES: tl.constexpr = len(query)
    key = read(keys, slots, head, 0, PIECES, query[0].dtype, HEADS, HEAD, LANES)
    value = read(values, slots, head, 1, PIECES, query[0].dtype, HEADS, HEAD, LANES)
    scores = tl.zeros([best.shape[0], slots.shape[0]], tl.float32)
    for piece in tl.static_range(PIECES):
        scores = _add_product(scores, query[piece], key[piece])
    scores *= SCALE
    if keys.dtype.element_ty == tl.int8:
        scores *= read_scales(keys, slots, head, HEADS, HEAD)[None, :]
    scores = tl.where(seen, scores, -float("inf"))
    higher = tl.maximum(best, tl.max(scores, 1))
    fade, weights = tl.exp2(best - higher)[:, None], tl.exp2(scores - higher[:, None])
    total = total * fade + (tl.sum(weights, 1)[:, None] if total.shape[1] == 1 else weights)
    if values.dtype.element_ty == tl.int8:
        weights *= read_scales(values, slots, head, HEADS, HEAD)[None, :] * HEADROOM
    remixed = ()
    for piece in tl.static_range(PIECES):
        remixed += (_add_product(mixed[piece] * fade, weights, value[piece]),)
    return higher, total, remixed


@triton.jit
def _store_mixed(
    starts: tl.tensor,
    present: tl.tensor,
    mixed: tl.tensor,
    factor: tl.tensor,
    values: tl.tensor,
    HEAD: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Store each query's weighted sum of values, `mixed`, multiplied by `factor`.

    An int8 cache is read with the even dimensions first, and this restores their usual order.
    """
    starts, present = starts[:, None], present[:, None]
    if values.dtype.element_ty == tl.int8:
        if len(mixed) == 2:
            whole = tl.interleave(mixed[0], mixed[1])
        else:
            halves = mixed[0].reshape(starts.shape[0], 2, LANES // 2)
            whole = halves.permute(0, 2, 1).reshape(starts.shape[0], LANES)
        lanes = tl.arange(0, LANES)[None, :]
        tl.store(starts + lanes, whole * (factor / HEADROOM), mask=present & (lanes < HEAD))
    else:
        for piece in tl.static_range(len(mixed)):
            lanes = piece_lanes(values, piece, len(mixed), LANES)[None, :]
            tl.store(starts + lanes, mixed[piece] * factor, mask=present & (lanes < HEAD))


@triton.jit
def decode(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tiles: tl.tensor,
    tile_count: tl.tensor,
    tables: tl.tensor,
    origins: tl.tensor,
    merges: tl.tensor,
    partials: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    LANES: tl.constexpr,
    SCALE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PIECES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Compute decode attention's partial results. Each query attends to all of its tile's keys.

    The grid is (heads, programs), and the programs take the tiles in turn. A CUDA graph's grid is
    fixed, so the number of tiles is read from memory. `partials` is [parts, heads, LANES +
    STATE_EXTRA], and gets one partial result for each query of each tile.
    """
    head, members = tl.program_id(0), tl.arange(0, QUERIES)
    for index in range(tl.program_id(1), tl.load(tile_count).to(tl.int32), tl.num_programs(1)):
        tile = tiles + index * FIELDS
        table, indirect = tables + tl.load(tile + TABLE), _field(tile, INDIRECT)
        rows, present = tl.load(tile + ROW) + members, members < _field(tile, COUNT)
        starts = queries + ((rows * HEADS + head) * 2 + _field(tile, OF_SINKS)) * LANES
        query = _read_queries(starts, present, PIECES, LANES)
        state = _empty_state(QUERIES, KEYS, PIECES, LANES)
        end = _field(tile, END)
        for start in tl.range(_field(tile, FIRST), end, KEYS, num_stages=STAGES):
            at = start + tl.arange(0, KEYS)
            # Reading the last key again, with no weight, costs less than a mask on every load.
            held = tl.minimum(at, end - 1)
            slots = locate(table, held)
            if origins is not None:
                moved = tl.load(origins + slots, mask=held >= indirect, other=0)
                slots = tl.where(held >= indirect, moved.to(tl.uint32), slots)
            seen = (at < end)[None, :]
            state = _absorb(
                state, query, keys, values, slots, seen, head, HEADS, HEAD, LANES, SCALE
            )

        best, total, mixed = state
        parts = tl.load(merges + 2 * rows, mask=present, other=0) + _field(tile, PART)
        results = partials + (parts * HEADS + head) * (LANES + STATE_EXTRA)
        _store_mixed(results, present, mixed, 1.0, values, LANES, LANES)
        tl.store(results + LANES, best, mask=present)
        tl.store(results + LANES + 1, tl.sum(total, 1), mask=present)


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
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PIECES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Compute prefill attention. The grid is (heads, tiles of up to QUERIES of a prompt's tokens).

    This kernel ignores the `BeamOrigins` indirection. A beam is prefilled only when it is being
    recomputed, and then its KV is in its own blocks.
    """
    head, tile = tl.program_id(0), tiles + tl.program_id(1) * FIELDS
    table, members = tables + tl.load(tile + TABLE), tl.arange(0, QUERIES)
    row, present = tl.load(tile + ROW), members < _field(tile, COUNT)
    asking = _field(tile, POSITION) + members
    window, both_ways = _field(tile, WINDOW), _field(tile, BIDIRECTIONAL)
    newest = tl.where(asking < both_ways, both_ways - 1, asking)
    sinks = tl.where(window > 0, tl.minimum(_field(tile, END), SINKS), 0)
    state = _empty_state(QUERIES, 1, PIECES, LANES)

    # Sinks take a second pass through the same loop. In a branch of their own, their matmuls would
    # make each of a Hopper GPU's matrix instructions wait for the one before. Hoisting is disabled
    # because addresses that the compiler moved out of this loop would spill registers.
    for of_sinks in tl.range(1 + (sinks > 0), disable_licm=True):
        own = queries + ((row * HEADS + head) * 2 + of_sinks) * LANES
        query = _read_queries(own + members * (HEADS * 2 * LANES), present, PIECES, LANES)
        first = tl.where(of_sinks == 1, 0, _field(tile, FIRST))
        end = tl.where(of_sinks == 1, sinks, _field(tile, END))
        oldest = tl.where((window > 0) & (of_sinks == 0), asking - window + 1, 0)[:, None]
        last = tl.minimum(newest, end - 1)[:, None]
        for start in tl.range(first, end, KEYS, num_stages=STAGES):
            at = start + tl.arange(0, KEYS)
            slots = locate(table, tl.minimum(at, end - 1))
            seen = (oldest <= at[None, :]) & (at[None, :] <= last)
            state = _absorb(
                state, query, keys, values, slots, seen, head, HEADS, HEAD, LANES, SCALE
            )

    _, total, mixed = state
    stride: tl.constexpr = HEADS * HEAD + INNER
    results = out + (row * stride + head * HEAD) + members * stride
    _store_mixed(results, present, mixed, 1 / tl.maximum(total, TINY), values, HEAD, LANES)
