"""GPT-J's rotary position embedding, which rotates adjacent pairs at the start of each head."""

import torch
from torch import Tensor

from serve_app.model.config import MAX_POSITIONS, ROTARY_BASE


def rotary_table(rotary_dim: int) -> Tensor:
    """Return each position's cosines and sines, as float32 [MAX_POSITIONS, 2, rotary_dim / 2]."""
    frequencies = 1.0 / ROTARY_BASE ** (torch.arange(0, rotary_dim, 2) / rotary_dim)
    angles = torch.outer(torch.arange(MAX_POSITIONS).float(), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """Rotate [tokens, heads, head_size] by `angles`, which has each token's row of the table."""
    cos, sin = angles[:, None].unbind(2)
    span = 2 * cos.shape[-1]
    even = heads[..., 0:span:2]
    odd = heads[..., 1:span:2]
    turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1)
    return torch.cat([turned.flatten(-2), heads[..., span:]], dim=-1)
