"""int4 weights: 16 levels, and a signed float16 scale for each group of neighbouring inputs.

A value is (level - ZERO) * scale + offset. As in ggml, byte j of a group holds its values j and
j + 16, so files in that format are served as they are.
"""

import torch
from torch import Tensor

from serve_app.errors import CheckpointError
from serve_app.model.config import INT4_GROUP
from serve_app.model.weights import Matrix

ZERO = 8
LOWEST = -ZERO
HIGHEST = ZERO - 1
_PEAK_LEVELS = (-8.0, -7.5, -8.5, -7.0)
"""The levels that a group's largest value may be mapped to. The first is ggml's choice."""


def pack(levels: Tensor) -> Tensor:
    """Pack levels from 0 to 15 two to a byte, in ggml's order."""
    low, high = levels.to(torch.uint8).reshape(len(levels), -1, 2, INT4_GROUP // 2).unbind(2)
    return (low | high << 4).flatten(1)


def values(weight: Tensor, scale: Tensor, offset: Tensor | None = None) -> Tensor:
    """Dequantise packed int4 weights to float32."""
    pairs = weight.unflatten(1, (-1, INT4_GROUP // 2))
    groups = (
        torch.cat([pairs & 15, pairs >> 4], 2).float().sub_(ZERO).mul_(scale[..., None].float())
    )
    return (groups if offset is None else groups.add_(offset[..., None])).flatten(1)


def rounded(matrix: Matrix, importance: Tensor | None = None) -> Matrix:
    """Quantise each weight to its nearest level.

    `importance`, if given, weighs each input column's squared error when the scales are chosen.
    """
    scale = best_scales(matrix.weight, importance)
    groups = matrix.weight.float().unflatten(1, (-1, INT4_GROUP))
    levels = nearest(groups, inverse(scale)[..., None]).add_(ZERO)
    return Matrix(pack(levels.flatten(1)), matrix.bias, scale)


def best_scales(weight: Tensor, importance: Tensor | None) -> Tensor:
    """Return each group's float16 scale.

    Without `importance`, the weight of largest magnitude maps to -8, as in ggml. With it, each of
    `_PEAK_LEVELS` is tried with its least-squares scale, and the scale with the least weighted
    error wins.
    """
    groups = weight.float().unflatten(1, (-1, INT4_GROUP))
    low = groups.amin(2)
    high = groups.amax(2)
    peak = torch.where(high > -low, high, low)
    best = peak / LOWEST
    if importance is not None:
        weights = importance.view(-1, INT4_GROUP)
        best_gain = torch.zeros_like(peak)
        weighted = groups * weights
        unit = inverse(peak)
        for level in _PEAK_LEVELS:
            levels = nearest(groups, (unit * level)[..., None])
            along = (levels * weighted).sum(2)
            scale = along / levels.square_().mul_(weights).sum(2)
            better = scale * along > best_gain
            best = scale.where(better, best)
            best_gain = (scale * along).where(better, best_gain)
    if not best.half().isfinite().all():
        raise CheckpointError(f"a weight of {peak.abs().max():.3g} does not fit int4: use int8")
    return best.half()


def nearest(values: Tensor, inverse_scale: Tensor) -> Tensor:
    return (values * inverse_scale).round_().clamp_(LOWEST, HIGHEST)


def inverse(scale: Tensor) -> Tensor:
    """Return 1 / scale in float32, and 0 where the scale is 0."""
    return scale.float().reciprocal().nan_to_num_(0, 0, 0)
