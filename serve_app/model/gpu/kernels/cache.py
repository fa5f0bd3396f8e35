# mypy: allow-untyped-decorators, disable-error-code="assignment"
"""Writes and reads one attention head's keys or values, in the KV layout of `plain/cache.py`.

HEAD is the size of an attention head, and LANES is that size padded to a power of two.
"""

import triton
import triton.language as tl

from serve_app.model import config
from serve_app.model.gpu.kernels.widening import widen_int8

BLOCK = tl.constexpr(config.BLOCK_SIZE)
SCALE_BYTES = tl.constexpr(config.KV_SCALE_BYTES)


@triton.jit
def _head_block(
    cache: tl.tensor,
    block: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
) -> tl.tensor:
    slot: tl.constexpr = HEAD + SCALE_BYTES * (cache.dtype.element_ty == tl.int8)
    return cache + (block * HEADS + head).to(tl.int64) * (BLOCK * slot)


@triton.jit
def _scales(start: tl.tensor, HEAD: tl.constexpr) -> tl.tensor:
    return (start + BLOCK * HEAD).to(tl.pointer_type(tl.float32))


@triton.jit
def write(
    cache: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    values: tl.tensor,
    lanes: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
) -> None:
    start = _head_block(cache, slot // BLOCK, head, HEADS, HEAD)
    if cache.dtype.element_ty == tl.int8:
        # The sum propagates any NaN, which the maximum would ignore.
        scale = tl.maximum(tl.max(tl.abs(values), 0), 1e-30) / 127 + tl.sum(values - values, 0)
        tl.store(_scales(start, HEAD) + slot % BLOCK, scale)
        values = tl.floor(values / scale + 0.5)
    places = start + slot % BLOCK * HEAD + lanes
    tl.store(places, values.to(cache.dtype.element_ty), mask=lanes < HEAD)


@triton.jit
def locate(table: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """Look up the KV slots of a sequence's `positions` in its block table."""
    positions = positions.to(tl.uint32)
    return tl.load(table + positions // BLOCK).to(tl.uint32) * BLOCK + positions % BLOCK


@triton.jit
def read(
    cache: tl.tensor,
    slots: tl.tensor,
    head: tl.tensor,
    AXIS: tl.constexpr,
    PIECES: tl.constexpr,
    DTYPE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Load one attention head's keys or values at these KV slots, as DTYPE.

    Returns a tuple of PIECES tensors: the whole head dimension, or its two halves. That dimension
    lies along AXIS, and the slots along the other axis. The caller chooses AXIS because Triton
    would not software-pipeline the loads if their result were transposed.

    An int8 cache is loaded two bytes at a time, so the even dimensions come first and then the odd.
    Its integers are only converted to floats: the caller must apply the scales from `read_scales`.
    """
    is_int8: tl.constexpr = cache.dtype.element_ty == tl.int8
    # Counting in units of several values keeps each slot's arithmetic within 32 bits.
    unit: tl.constexpr = BLOCK if HEAD // BLOCK * BLOCK == HEAD else 2 if is_int8 else 1
    block_units: tl.constexpr = HEADS * BLOCK * (HEAD + SCALE_BYTES * is_int8) // unit
    units = slots // BLOCK * block_units + slots % BLOCK * (HEAD // unit)
    units = tl.expand_dims(units, AXIS).to(tl.int64)
    start = _head_block(cache, 0, head, HEADS, HEAD)
    lanes = tl.expand_dims(tl.arange(0, LANES // 2), 1 - AXIS)
    if is_int8:
        tl.static_assert(HEAD % 2 == 0, "an int8 cache needs an even head size")
        places = start.to(tl.pointer_type(tl.uint16)) + lanes + units * (unit // 2)
        words = tl.load(places, mask=lanes < HEAD // 2, other=0)
        first, second = widen_int8(words, 0, DTYPE), widen_int8(words, 1, DTYPE)
    else:
        places = start + lanes + units * unit
        first = tl.load(places, mask=lanes < HEAD, other=0.0).to(DTYPE)
        second = tl.load(places + LANES // 2, mask=lanes < HEAD - LANES // 2, other=0.0).to(DTYPE)
    if PIECES == 2:
        pieces = first, second
    elif AXIS == 0:
        pieces = (tl.join(first, second).permute(2, 0, 1).reshape(LANES, slots.shape[0]),)
    else:
        pieces = (tl.join(first, second).permute(0, 2, 1).reshape(slots.shape[0], LANES),)
    return pieces


@triton.jit
def piece_lanes(
    cache: tl.tensor, piece: tl.constexpr, PIECES: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """Return the indices, within an attention head, of the dimensions in slice number `piece`.

    Attention cuts the padded head dimension into PIECES equal slices. With a float cache the
    dimensions are in their usual order. With an int8 cache the order is 0, 2, 4, ..., 1, 3, 5, ...
    """
    lanes = piece * (LANES // PIECES) + tl.arange(0, LANES // PIECES)
    if cache.dtype.element_ty == tl.int8:
        lanes = lanes % (LANES // 2) * 2 + lanes // (LANES // 2)
    return lanes


@triton.jit
def read_scales(
    cache: tl.tensor, slots: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, HEAD: tl.constexpr
) -> tl.tensor:
    """Load the dequantisation scales of one attention head at these slots of an int8 cache."""
    start = _head_block(cache, slots // BLOCK, head, HEADS, HEAD)
    return tl.load(_scales(start, HEAD) + slots % BLOCK)
