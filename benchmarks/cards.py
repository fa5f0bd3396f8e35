"""The specifications of the GPUs that GPT-J is usually served on, from NVIDIA's and AWS's data."""

from typing import NamedTuple

MIB = 2**20


class CardSpec(NamedTuple):
    capability: tuple[int, int]
    processors: int
    memory: int
    """The bytes of memory that a program can use."""
    bandwidth: float
    """The memory bandwidth, in bytes a second."""
    flops_16_bit: float
    flops_fp8: float | None = None
    """Both FLOP rates are those of the tensor cores, without sparsity."""


CARDS = {
    "T4": CardSpec((7, 5), 40, 14900 * MIB, 320e9, 65e12),
    "A10G": CardSpec((8, 6), 80, 22500 * MIB, 600e9, 70e12),
    "L4": CardSpec((8, 9), 58, 22500 * MIB, 300e9, 121e12, 242e12),
    "A100": CardSpec((8, 0), 108, 81000 * MIB, 2039e9, 312e12),
    "H100": CardSpec((9, 0), 132, 81000 * MIB, 3350e9, 989e12, 1979e12),
}
