"""Storage for the paged KV cache."""

import math

import numpy as np
import torch
from torch import Tensor

from serve_app.model.batch import Carried, HostBatch
from serve_app.model.config import BLOCK_SIZE, PADDING_BLOCK
from serve_app.model.plain.backend import Backend
from serve_app.model.transfer import upload_together


def block_bytes(backend: Backend, layers: int) -> int:
    return math.prod(_shape(backend, layers, 1)) * backend.kv_dtype.itemsize


def allocate_kv(backend: Backend, layers: int, blocks: int) -> Tensor:
    """Allocate a zeroed KV cache, [layers, 2, blocks, *block_shape].

    `blocks` includes the padding block.
    """
    shape = _shape(backend, layers, blocks)
    if backend.device.type != "cpu":
        return torch.zeros(shape, dtype=backend.kv_dtype, device=backend.device)
    # numpy gets zeroed pages from the operating system, so a block costs memory only once used.
    size = blocks * block_bytes(backend, layers)
    cache_line = 64
    pages = torch.from_numpy(np.zeros(size + cache_line, np.uint8))
    start = -pages.data_ptr() % cache_line
    return pages[start : start + size].view(backend.kv_dtype).view(shape)


def copy_blocks(kv: Tensor, copies: Tensor) -> None:
    """Copy KV blocks by (source, destination) pairs, as if all reads came before any write."""
    if not len(copies):
        return
    if not kv.is_cpu:
        kv[:, :, copies[:, 1]] = kv[:, :, copies[:, 0]]
        return
    # On a CPU, torch's advanced indexing copies one value at a time through a temporary.
    source_of = {destination: source for source, destination in copies.tolist()}
    saved: dict[int, Tensor] = {}
    while source_of:
        unread = set(source_of.values()) - set(saved)
        ready = [block for block in source_of if block not in unread]
        if not ready:  # The remaining copies form cycles. Saving one block breaks a cycle.
            block = next(iter(source_of))
            saved = {block: kv[:, :, block].clone()}
        for destination in ready:
            source = source_of.pop(destination)
            kv[:, :, destination] = saved.get(source, kv[:, :, source])


class BeamOrigins:
    """Maps each KV slot in a beam's own blocks to the slot where that position's KV was written.

    When a beam continues another beam, it inherits these slot numbers and not the KV itself. A GPU
    then reads the KV through them, like TensorRT-LLM's cache indirection. A CPU copies the blocks
    whose numbers differ.
    """

    def __init__(self, blocks: int, device: torch.device) -> None:
        self.slots = torch.arange(blocks * BLOCK_SIZE, device=device)
        self._by_block = self.slots.view(blocks, BLOCK_SIZE)

    def reorder(self, batch: HostBatch, carried: Carried | None, kv: Tensor | None = None) -> None:
        """Reorder the beams for a step: each takes over the KV slot numbers of its parent beam.

        If `kv` is given, also copy the parent's KV, for a back end that cannot read through the
        slot numbers.
        """
        arrays = [_own_blocks(batch), batch.beam_parents, batch.slots]
        blocks, parents, written = upload_together(arrays, self.slots.device)
        sources = blocks.index_select(0, carried.parents(parents) if carried else parents)
        inherited = self._by_block[sources]
        if kv is not None:
            differ = (inherited != self._by_block[blocks]).any(2)
            copy_blocks(kv, torch.stack([sources[differ], blocks[differ]], dim=1))
        self._by_block[blocks] = inherited
        self.slots.index_copy_(0, written, written)


def _own_blocks(batch: HostBatch) -> np.ndarray:
    """Return [beams, blocks]: the KV blocks that each beam does not share with its group.

    They start at the block in which the shared prefix ends. Short rows end in the padding block.
    """
    beams = batch.beams[:, None]
    first = batch.prefixes[beams] // BLOCK_SIZE
    last = (batch.lengths[beams] - 1) // BLOCK_SIZE
    columns = first + np.arange((last - first).max() + 1)
    blocks = batch.block_tables[beams, np.minimum(columns, last)]
    return np.where(columns <= last, blocks, PADDING_BLOCK)


def _shape(backend: Backend, layers: int, blocks: int) -> tuple[int, ...]:
    return (layers, 2, blocks, *backend.block_shape)
