"""Moves weights that lie in shared memory, as the object store's do, into huge pages.

Decoding streams through the weights, and pays for a walk of the page tables at every page. Linux
gives shared memory small pages, but since 6.1 it merges them when asked. It does so only through a
mapping whose addresses are aligned as its file's offsets are. Ray's is not, so we make a second.
"""

import ctypes
import errno
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

HUGE_PAGE = 2**21
_MADV_COLLAPSE = 25
_MREMAP_MAYMOVE_AND_FIXED = 3
_ATTEMPTS = 5

_merger = ThreadPoolExecutor(1, "huge-pages")
"""Merging copies every page, which can take seconds a gigabyte. The model runs meanwhile."""


class _Mapping(mmap.mmap):
    source: Tensor
    """Kept alive, or the object store would give its memory to another object."""


def in_huge_pages(tensor: Tensor) -> Tensor:
    """The same memory, at an address where Linux is asked to merge its pages if they are shared."""
    if sys.platform != "linux" or tensor.nbytes < 2 * HUGE_PAGE:
        return tensor
    if (offset := _shared_offset(tensor)) is None:
        return tensor
    mapping = _Mapping(-1, tensor.nbytes + HUGE_PAGE, mmap.MAP_PRIVATE)
    mapping.source = tensor
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    start = (offset - memory.data_ptr()) % HUGE_PAGE
    alias = memory[start : start + tensor.nbytes]
    if not _map_again(tensor, alias.data_ptr()):
        return tensor
    _merger.submit(_merge, alias)
    return alias.view(tensor.dtype).view(tensor.shape)


def _shared_offset(tensor: Tensor) -> int | None:
    """Where it starts in the file that it is mapped from. None if its memory is private."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions, offset = line.split()[:3]
        start, end = (int(address, 16) for address in addresses.split(b"-"))
        if permissions.endswith(b"s") and start <= tensor.data_ptr() <= end - tensor.nbytes:
            return int(offset, 16) + tensor.data_ptr() - start
    return None


def _map_again(tensor: Tensor, address: int) -> bool:
    """Given an old size of 0, `mremap` leaves the first mapping where it is."""
    mremap = ctypes.CDLL(None).mremap
    mremap.restype = ctypes.c_void_p
    within = address % mmap.PAGESIZE
    old, new = (ctypes.c_void_p(at - within) for at in (tensor.data_ptr(), address))
    sizes = (ctypes.c_size_t(0), ctypes.c_size_t(within + tensor.nbytes))
    return bool(mremap(old, *sizes, _MREMAP_MAYMOVE_AND_FIXED, new) == new.value)


def _merge(memory: Tensor) -> None:
    """The huge pages that lie wholly inside it. Whatever Linux refuses just stays in small ones."""
    memory = memory[-memory.data_ptr() % HUGE_PAGE :]
    start, size = memory.data_ptr(), memory.nbytes // HUGE_PAGE * HUGE_PAGE
    madvise = ctypes.CDLL(None, use_errno=True).madvise  # `mmap.madvise` would hold the GIL.
    for _ in range(_ATTEMPTS):
        failed = madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_COLLAPSE)
        if not failed or ctypes.get_errno() != errno.EAGAIN:  # EAGAIN: a page was in use.
            return
