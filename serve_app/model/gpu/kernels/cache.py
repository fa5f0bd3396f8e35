# mypy: allow-untyped-decorators
"""Writing and reading this program's head in the cache, as `plain/cache.py` lays it out."""

import triton
import triton.language as tl

from serve_app.model import config

SCALE_BYTES = tl.constexpr(config.KV_SCALE_BYTES)


@triton.jit
def _head_block(
    cache: tl.tensor, block: tl.tensor, HEADS: tl.constexpr, HEAD: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    slot: tl.constexpr = HEAD + SCALE_BYTES * (cache.dtype.element_ty == tl.int8)
    return cache + (block * HEADS + tl.program_id(1)) * (BLOCK * slot)


@triton.jit
def _scales(start: tl.tensor, HEAD: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    return (start + BLOCK * HEAD).to(tl.pointer_type(tl.float32))


@triton.jit
def write(
    cache: tl.tensor,
    slot: tl.tensor,
    values: tl.tensor,
    lanes: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start = _head_block(cache, slot // BLOCK, HEADS, HEAD, BLOCK)
    if cache.dtype.element_ty == tl.int8:
        # The sum carries any NaN, which the maximum would pass over.
        scale = tl.maximum(tl.max(tl.abs(values), 0), 1e-30) / 127 + tl.sum(values - values, 0)
        tl.store(_scales(start, HEAD, BLOCK) + slot % BLOCK, scale)
        values = tl.floor(values / scale + 0.5)
    places = start + slot % BLOCK * HEAD + lanes
    tl.store(places, values.to(cache.dtype.element_ty), mask=lanes < HEAD)


@triton.jit
def read(
    cache: tl.tensor,
    table: tl.tensor,
    at: tl.tensor,
    end: tl.tensor,
    lanes: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """[positions `at`, lanes], with zeros from `end` on."""
    block = tl.load(table + at // BLOCK, mask=at < end, other=0)
    start = _head_block(cache, block, HEADS, HEAD, BLOCK)
    live = (at < end)[:, None] & (lanes < HEAD)[None, :]
    values = tl.load((start + at % BLOCK * HEAD)[:, None] + lanes[None, :], mask=live, other=0.0)
    if cache.dtype.element_ty == tl.int8:
        scales = tl.load(_scales(start, HEAD, BLOCK) + at % BLOCK, mask=at < end, other=0.0)
        values = values.to(tl.float32) * scales[:, None]
    return values
