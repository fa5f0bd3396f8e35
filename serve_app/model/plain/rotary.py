"""GPT-J's rotary position embedding.

It rotates adjacent pairs among the first `rotary_dim` dimensions of each attention head.
"""

import torch
from torch import Tensor

from serve_app.model.config import MAX_POSITIONS, ROTARY_BASE


def rotary_table(rotary_dim: int) -> Tensor:
    """Return each position's cosines and sines, as float32 [MAX_POSITIONS, 2, rotary_dim / 2]."""
    frequencies = 1.0 / ROTARY_BASE ** (torch.arange(0, rotary_dim, 2) / rotary_dim)
    angles = torch.outer(torch.arange(MAX_POSITIONS).float(), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """Apply the rotary embedding to [tokens, heads, head_size] queries or keys.

    `angles` has each token's row of `rotary_table`.
    """
    cos, sin = angles[:, None].unbind(2)
    span = 2 * cos.shape[-1]
    even = heads[..., 0:span:2]
    odd = heads[..., 1:span:2]
    turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1)
    return torch.cat([turned.flatten(-2), heads[..., span:]], dim=-1)
