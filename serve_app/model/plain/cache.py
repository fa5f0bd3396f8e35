"""Writes and reads one layer's KV cache in plain torch.

In int8, each attention head's share of a block has its [BLOCK_SIZE, head_size] values and then a
float32 scale for each slot. The cache is thus one tensor, and blocks are copied and shared in the
same way at every precision.
"""

import torch
from torch import Tensor

from serve_app.model.config import BLOCK_SIZE, KV_SCALE_BYTES

_LIMIT = 127


def write(cache: Tensor, blocks: Tensor, offsets: Tensor, heads: Tensor) -> None:
    """Write [tokens, heads, head_size] keys or values to a [blocks, heads, BLOCK_SIZE, …] cache."""
    if cache.dtype != torch.int8:
        cache[blocks, :, offsets] = heads.to(cache.dtype)
        return
    levels, scales = _split(cache)
    scale = heads.abs().amax(2).clamp_(min=1e-30) / _LIMIT
    levels[blocks, :, offsets] = (heads / scale[..., None]).round_().to(torch.int8)
    scales[blocks, :, offsets] = scale


def read(cache: Tensor, blocks: Tensor, offsets: Tensor) -> Tensor:
    """Read keys or values from the given slots, as float32 [tokens, heads, head_size]."""
    if cache.dtype != torch.int8:
        return cache[blocks, :, offsets].float()
    levels, scales = _split(cache)
    return levels[blocks, :, offsets] * scales[blocks, :, offsets, None]


def _split(cache: Tensor) -> tuple[Tensor, Tensor]:
    sizes = [BLOCK_SIZE * (cache.shape[-1] - KV_SCALE_BYTES), BLOCK_SIZE * KV_SCALE_BYTES]
    levels, scales = cache.flatten(2).split(sizes, 2)
    return levels.unflatten(2, (BLOCK_SIZE, -1)), scales.view(torch.float32)
