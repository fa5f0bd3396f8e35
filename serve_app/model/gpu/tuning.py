"""The tile sizes that the kernels are launched with, and the defaults for each kind of GPU.

The defaults were chosen from the compiled code, to fit registers and shared memory. None has been
timed. `gptj tune` times other sizes against them on the user's own GPU.

A "processor" here is one of the GPU's streaming multiprocessors (SMs).
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

SINGLE_TOKENS = 17
"""A sequence with at most this many new tokens (one and its drafts) takes the decode kernel."""

ROW_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)
"""The row counts that have their own matmul tile.

A matmul uses the tile of the smallest count that covers its rows.
"""

MAX_SPLITS = 16
"""The most splits of a matmul's inputs (split-K), or of an average sequence's keys (split-KV)."""

DRAW_LANES = 4096
FIRST_WITH_TENSOR_CORES = (8, 0)
"""The first compute capability whose tensor cores Triton uses. It does not use a T4's."""
FIRST_WITH_FP8 = (8, 9)
HOPPER = (9, 0)

THREE_PROGRAMS = 168
"""The most registers per thread with which three programs of four warps fit on one SM."""


@dataclass(frozen=True)
class AttentionTile:
    """The launch configuration of an attention kernel."""

    queries: int
    """The rows that read the same keys together. With one row, tensor cores are not used."""
    keys: int
    """The number of keys in each iteration of the loop."""
    warps: int = 4
    stages: int = 1
    """Triton's `num_stages`, shared by a key's load and the one or two loads of its address."""
    pieces: int = 2
    """1 to multiply an attention head's dimensions all at once, or 2 to do so in two halves."""
    registers: int | None = None
    """The limit on registers per thread."""
    programs: int = 8
    """The programs per SM that decode aims for when it splits long sequences' keys."""


@dataclass(frozen=True)
class ProductTile:
    """The launch configuration of an int8 or int4 matmul: what one program computes."""

    rows: int
    """The number of input rows. With one row, tensor cores are not used."""
    span: int
    """The number of outputs."""
    depth: int
    """The number of inputs in each iteration of the loop, which is at least 128."""
    warps: int = 4
    stages: int = 3
    registers: int | None = None
    programs: int = 3
    """The input dimension is split (split-K) until each SM has this many programs."""


Tile = AttentionTile | ProductTile | None
Slot = Literal["decode", "shared", "prefill"] | int
"""What a tile is chosen for: an attention kernel, or matmuls with one of the ROW_COUNTS."""
SLOTS: tuple[Slot, ...] = ("decode", "shared", "prefill", *ROW_COUNTS)

ONE_QUERY = AttentionTile(queries=1, keys=32)
ONE_ROW = ProductTile(rows=1, span=8, depth=1024, stages=1, programs=4)


@dataclass(frozen=True)
class Tuning:
    """The tile sizes for each kernel.

    The default, `Tuning()`, is the last to be tried at start: none of its tiles uses `tl.dot`.
    """

    decode: AttentionTile = ONE_QUERY
    shared: AttentionTile | None = None
    """The tile for decode steps whose beams or choices share a prompt.

    With None, each sequence reads the prompt separately.
    """
    prefill: AttentionTile | None = None
    """With None, prompts go through torch's scaled_dot_product_attention."""
    products: tuple[ProductTile | None, ...] = (ONE_ROW,) * 4 + (None,) * 8
    """A tile for each of ROW_COUNTS. With None, or more rows, cuBLAS gets dequantised weights."""

    def product_tile(self, rows: int) -> ProductTile | None:
        return self.products[bisect_left(ROW_COUNTS, rows)] if rows <= ROW_COUNTS[-1] else None

    def tile(self, slot: Slot) -> Tile:
        return self.product_tile(slot) if isinstance(slot, int) else getattr(self, slot)

    def with_tile(self, slot: Slot, tile: Any) -> "Tuning":
        if not isinstance(slot, int):
            return replace(self, **{slot: tile})
        index = ROW_COUNTS.index(slot)
        return replace(self, products=(*self.products[:index], tile, *self.products[index + 1 :]))


def has_tensor_cores(capability: tuple[int, int], dtype: torch.dtype) -> bool:
    """Return whether Triton's matmuls use tensor cores for this GPU and dtype.

    They never do in float32, which tensor cores cannot compute exactly.
    """
    return capability >= FIRST_WITH_TENSOR_CORES and dtype != torch.float32


def tuning_for(capability: tuple[int, int], dtype: torch.dtype, int8_cache: bool = False) -> Tuning:
    """Return the default tiles for a GPU of this compute capability."""
    if not has_tensor_cores(capability, dtype):
        return _without_tensor_cores(dtype)
    hopper = capability == HOPPER
    # An int8 iteration takes half the shared memory, which leaves room for a second in flight.
    stages = 7 if int8_cache and capability in (FIRST_WITH_TENSOR_CORES, HOPPER) else 4
    decode = AttentionTile(16, 32, stages=stages, registers=THREE_PROGRAMS)
    if hopper:
        # Hopper waits for each matmul of converted int8 values, so an int8 attention head is not
        # halved.
        prefill = AttentionTile(128, 32, warps=8, stages=3, pieces=1 if int8_cache else 2)
    elif int8_cache:
        prefill = AttentionTile(32, 32, stages=3)
    else:
        prefill = AttentionTile(128, 16, warps=8, stages=3)
    few = ProductTile(8, 64, 256)
    many = ProductTile(128, 128, 128, 8, registers=THREE_PROGRAMS if hopper else None, programs=1)
    products = (
        *[few] * 4,
        ProductTile(16, 64, 256),
        # With no limit stated, the compiler spills registers here to fit one more program.
        ProductTile(32, 64, 128, registers=THREE_PROGRAMS),
        ProductTile(64, 128, 128, warps=8, programs=2),
        *[many] * 2,  # Logits come 256 rows at a time, so the LM head is never dequantised.
        *[None] * 3,
    )
    return Tuning(decode, decode, prefill, products)


def _without_tensor_cores(dtype: torch.dtype) -> Tuning:
    # torch's attention does use a T4's tensor cores. Models in float32 are small, and its several
    # launches for each prompt would cost them more than it saves.
    prefill = AttentionTile(16, 16, warps=8) if dtype == torch.float32 else None
    # Dequantising moves 5 bytes a weight, which takes a T4 as long as 32 rows of plain arithmetic.
    tiles = (*[ONE_ROW] * 3, *[ProductTile(16, 32, 128, stages=1)] * 3, *[None] * 6)
    return Tuning(ONE_QUERY, AttentionTile(4, 16), prefill, tiles)
