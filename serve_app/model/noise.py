"""Stateless Gumbel noise for sampling: a hash of the seed, choice index, position and token.

The argmax of `logits + Gumbel noise` is an exact sample. Unlike a search through cumulative sums,
it hardly ever changes when a different batch rounds the logits differently.
"""

from collections.abc import Iterable
from functools import cache
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Odd multipliers, as signed 32-bit numbers: the golden ratio's and MurmurHash3's two.
SPREAD = -0x61C88647
FIRST = -0x7A143595
SECOND = -0x3D4D51CB


def noise_keys(draws: Iterable[tuple[int, int, int]]) -> Tensor:
    """Hash each (seed, choice index, position) into two int32 keys for `gumbel_noise`."""
    digests = [blake2b(b"(%d, %d, %d)" % draw, digest_size=8).digest() for draw in draws]
    return torch.frombuffer(bytearray().join(digests), dtype=torch.int32).view(-1, 2)


def gumbel_noise(keys: Tensor, like: Tensor) -> Tensor:
    """Return Gumbel noise with a row for each row of `keys`, and the width and device of `like`."""
    bits = _scramble(_spread(like.shape[1], like.device) + keys[:, :1])
    bits = _scramble(bits.bitwise_xor_(keys[:, 1:])).bitwise_and_(0x7FFFFFFF)
    # Float32 is finest near 0, so that is where the rare large values of the noise come from.
    minus_uniform = bits.float().add_(0.5).mul_(-(2.0**-31)).clamp_(min=2.0**-24 - 1)
    return minus_uniform.log1p_().neg_().log_().neg_()


@cache
def _spread(tokens: int, device: torch.device) -> Tensor:
    return torch.arange(tokens, dtype=torch.int32, device=device) * SPREAD


def _scramble(bits: Tensor) -> Tensor:
    # Use numpy's unsigned type on a CPU: torch's shifts are signed, and not vectorised there.
    work: Any = bits.numpy().view(np.uint32) if bits.is_cpu else bits
    for shift, factor in ((16, FIRST), (13, SECOND), (16, None)):
        work ^= work >> shift if bits.is_cpu else (work >> shift) & (2 ** (32 - shift) - 1)
        if factor:
            work *= factor % 2**32 if bits.is_cpu else factor
    return bits
