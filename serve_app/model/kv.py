"""Storage for the paged KV cache."""

import math

import numpy as np
import torch
from torch import Tensor

from serve_app.model.plain.backend import Backend


def block_bytes(backend: Backend, layers: int) -> int:
    return math.prod(_shape(backend, layers, 1)) * backend.kv_dtype.itemsize


def allocate_kv(backend: Backend, layers: int, blocks: int) -> Tensor:
    """Zeroed [layers, 2, blocks, *block_shape]; `blocks` counts the padding one."""
    shape = _shape(backend, layers, blocks)
    if backend.device.type != "cpu":
        return torch.zeros(shape, dtype=backend.kv_dtype, device=backend.device)
    # numpy leaves the zeroing to the kernel, so a block costs memory only once it is used.
    size, cache_line = blocks * block_bytes(backend, layers), 64
    pages = torch.from_numpy(np.zeros(size + cache_line, np.uint8))
    start = -pages.data_ptr() % cache_line
    return pages[start : start + size].view(backend.kv_dtype).view(shape)


def copy_blocks(kv: Tensor, copies: Tensor) -> None:
    if len(copies):
        kv[:, :, copies[:, 1]] = kv[:, :, copies[:, 0]]


def _shape(backend: Backend, layers: int, blocks: int) -> tuple[int, ...]:
    return (layers, 2, blocks, *backend.block_shape)
