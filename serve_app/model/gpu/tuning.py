"""Tile sizes for the kernels, chosen to fit registers and shared memory. None has been timed."""

from dataclasses import dataclass

import torch

SINGLE_TOKENS = 17
"""A sequence with at most this many new tokens (one and its drafts) is decoded a token a row."""

MAX_SPLITS = 16
PROGRAMS_PER_PROCESSOR = 4
DECODE_KEYS = 32
DRAW_LANES = 4096


@dataclass(frozen=True)
class Tuning:
    prefill_queries: int = 0
    """With 0 there is no prefill kernel, and prompts too are attended a token a row."""
    prefill_keys: int = 16
    prefill_stages: int = 1
    prefill_warps: int = 8
    int8_by_row: int = 8
    """The most rows that int8 weights are multiplied with one at a time."""
    int8_by_tile: int = 0
    """Likewise for tensor cores. With more rows, the weights are restored for cuBLAS."""


def tuning_for(capability: tuple[int, int], dtype: torch.dtype) -> Tuning:
    # Triton uses tensor cores only from Ampere on, and they cannot do exact float32.
    if capability < (8, 0) or dtype == torch.float32:
        return Tuning(prefill_queries=16)
    return Tuning(
        prefill_queries=64,
        prefill_keys=32,
        prefill_stages=2,
        prefill_warps=4,
        int8_by_row=2,
        int8_by_tile=128,
    )


def key_splits(programs: int, processors: int) -> int:
    """Into how many pieces to divide each history, so that a small batch fills the device."""
    return max(1, min(MAX_SPLITS, PROGRAMS_PER_PROCESSOR * processors // programs))
