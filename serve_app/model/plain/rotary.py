"""Rotary position embedding, on neighbouring pairs at the start of each head."""

import torch
from torch import Tensor

from serve_app.model.config import MAX_POSITIONS, ROTARY_BASE


def rotary_table(rotary_dim: int) -> Tensor:
    """Float32 [MAX_POSITIONS, 2, rotary_dim / 2]: the cosines, then the sines, of each position."""
    frequencies = 1.0 / ROTARY_BASE ** (torch.arange(0, rotary_dim, 2) / rotary_dim)
    angles = torch.outer(torch.arange(MAX_POSITIONS).float(), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """Turn [tokens, heads, head_size] by each token's row of the table."""
    cos, sin = angles[:, None].unbind(2)
    span = 2 * cos.shape[-1]
    even = heads[..., 0:span:2]
    odd = heads[..., 1:span:2]
    turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1)
    return torch.cat([turned.flatten(-2), heads[..., span:]], dim=-1)
