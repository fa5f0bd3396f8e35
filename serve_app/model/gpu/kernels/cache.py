# mypy: allow-untyped-decorators
"""Writing and reading one head in the cache, as `plain/cache.py` lays it out."""

import triton
import triton.language as tl

from serve_app.model import config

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
    return cache + (block * HEADS + head) * (BLOCK * slot)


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
        # The sum carries any NaN, which the maximum would pass over.
        scale = tl.maximum(tl.max(tl.abs(values), 0), 1e-30) / 127 + tl.sum(values - values, 0)
        tl.store(_scales(start, HEAD) + slot % BLOCK, scale)
        values = tl.floor(values / scale + 0.5)
    places = start + slot % BLOCK * HEAD + lanes
    tl.store(places, values.to(cache.dtype.element_ty), mask=lanes < HEAD)


@triton.jit
def locate(table: tl.tensor, positions: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The slots of a sequence's positions."""
    return tl.load(table + positions // BLOCK, mask=live, other=0) * BLOCK + positions % BLOCK


@triton.jit
def read(
    cache: tl.tensor,
    slots: tl.tensor,
    live: tl.tensor,
    head: tl.tensor,
    lanes: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
) -> tl.tensor:
    """[slots, lanes], with zeros for the slots that are not `live`."""
    start = _head_block(cache, slots // BLOCK, head, HEADS, HEAD)
    places = (start + slots % BLOCK * HEAD)[:, None] + lanes[None, :]
    values = tl.load(places, mask=live[:, None] & (lanes < HEAD)[None, :], other=0.0)
    if cache.dtype.element_ty == tl.int8:
        scales = tl.load(_scales(start, HEAD) + slots % BLOCK, mask=live, other=0.0)
        values = values.to(tl.float32) * scales[:, None]
    return values
