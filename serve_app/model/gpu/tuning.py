"""Tile sizes for the kernels, chosen to fit registers and shared memory. None has been timed."""

from dataclasses import dataclass

import torch

SINGLE_TOKENS = 17
"""A sequence with at most this many new tokens (one and its drafts) is decoded a token a row."""

PREFIX_QUERIES = 16
"""Rows that read a common prompt together: the fewest that a tensor core multiplies."""

MAX_SPLITS = 16
PROGRAMS_PER_PROCESSOR = 4
DECODE_KEYS = 32
DRAW_LANES = 4096
FIRST_WITH_FP8 = (8, 9)


@dataclass(frozen=True)
class Tuning:
    prefill_queries: int = 0
    """With 0, no attention kernel multiplies matrices: every token reads all its own keys."""
    prefill_keys: int = 16
    prefill_stages: int = 1
    prefill_warps: int = 8
    by_row: int = 8
    """The most rows that quantised weights are multiplied with one at a time."""
    by_tile: int = 0
    """Likewise in tiles. With more rows, restoring the weights for cuBLAS is the faster way."""
    tile_rows: int = 16
    tile_bytes: int = 64
    """Of each output's weights, at a time."""


def tuning_for(capability: tuple[int, int], dtype: torch.dtype) -> Tuning:
    # Triton uses tensor cores only from Ampere on, and they cannot do exact float32.
    if capability < (8, 0) or dtype == torch.float32:
        # Restoring moves 5 bytes a weight, which takes a T4 as long as 32 rows of plain arithmetic.
        return Tuning(prefill_queries=16, by_row=4, by_tile=32)
    return Tuning(
        prefill_queries=64,
        prefill_keys=32,
        prefill_stages=2,
        prefill_warps=4,
        by_row=2,
        by_tile=128,
        tile_rows=32,
        tile_bytes=256,
    )


def key_splits(programs: int, processors: int) -> int:
    """Into how many pieces to divide each history, so that a small batch fills the device."""
    return max(1, min(MAX_SPLITS, PROGRAMS_PER_PROCESSOR * processors // programs))
