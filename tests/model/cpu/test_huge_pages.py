"""Weights in shared memory, seen through a second mapping that Linux can give huge pages."""

import mmap
import os
import re
import sys
import weakref
from pathlib import Path

import pytest
import torch

from serve_app.model.cpu import huge_pages
from serve_app.model.cpu.huge_pages import HUGE_PAGE, in_huge_pages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has them")

NAME = "weights-under-test"
SIZE = 6 * HUGE_PAGE


def shared_bytes(file_offset=0, flags=mmap.MAP_SHARED):
    with os.fdopen(os.memfd_create(NAME), "r+b") as file:
        file.truncate(file_offset + SIZE)
        mapping = mmap.mmap(file.fileno(), SIZE, flags, offset=file_offset)
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    return memory.random_(generator=torch.Generator().manual_seed(0))


def wait_for_merging():
    huge_pages._merger.submit(int).result()


def mappings():
    regions = re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text())
    return [region for region in regions if NAME in region.partition("\n")[0]]


def linux_merges_shared_pages():
    version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    setting = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
    return version >= (6, 1) and setting.exists() and "[deny]" not in setting.read_text()


@pytest.mark.parametrize("file_offset", [0, 3 * mmap.PAGESIZE])
@pytest.mark.parametrize("start", [0, 64, HUGE_PAGE - 64])
def test_it_is_the_same_memory_and_no_neighbour_changes(file_offset, start):
    memory = shared_bytes(file_offset)
    expected = memory.clone()
    weight = memory[start:-192].view(torch.int16)[None]
    moved = in_huge_pages(weight)
    wait_for_merging()
    assert moved.data_ptr() != weight.data_ptr()
    assert moved.data_ptr() % HUGE_PAGE == (file_offset + start) % HUGE_PAGE
    assert torch.equal(memory, expected)
    weight += 1
    assert torch.equal(moved, weight)


def test_every_huge_page_inside_it_is_merged():
    if not linux_merges_shared_pages():
        pytest.skip("this Linux does not merge shared pages")
    moved = in_huge_pages(shared_bytes(mmap.PAGESIZE)[64:])
    wait_for_merging()
    (own,) = [one for one in mappings() if int(one.split("-")[0], 16) == moved.data_ptr() - 64]
    assert 1024 * int(re.search(r"ShmemPmdMapped: +(\d+)", own)[1]) == SIZE - HUGE_PAGE


def test_the_original_lives_exactly_as_long_as_the_second_mapping():
    weight = shared_bytes()
    original, before = weakref.ref(weight), len(mappings())
    moved = in_huge_pages(weight)
    wait_for_merging()
    del weight
    assert original() is not None
    assert len(mappings()) == before + 1
    del moved
    assert original() is None
    assert len(mappings()) == before - 1


def test_private_memory_and_small_tensors_stay_where_they_are():
    small = shared_bytes()[:HUGE_PAGE]
    for weight in (torch.zeros(SIZE), shared_bytes(flags=mmap.MAP_PRIVATE), small):
        assert in_huge_pages(weight) is weight
