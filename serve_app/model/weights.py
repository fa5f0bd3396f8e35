"""The fused weights that checkpoints yield and the model consumes, a part at a time.

A model is one `Embedding`, then each `Layer` in order, then one `Head`.
"""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Matrix:
    """`x @ weight.T + bias`. Once prepared, everything but `weight` is float32."""

    weight: Tensor
    bias: Tensor
    scale: Tensor | None = None
    """For an int8 weight, the factor that restores each row."""
    rotation: int = 0
    """If not 0, inputs need a normalised Hadamard transform in groups of this width first."""
    packed_from: tuple[int, int] | None = None
    """If `weight` is in the order of this processor's kernels, the shape that it had before."""


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Embedding:
    weight: Tensor


@dataclass(frozen=True)
class Layer:
    norm: Norm
    expand: Matrix
    """q, k, v and fc_in stacked: [3 * width + inner, width]. Rotary pairs are neighbours."""
    contract: Matrix
    """out_proj and fc_out side by side: [width, width + inner]."""


@dataclass(frozen=True)
class Head:
    norm: Norm
    output: Matrix


Part = Embedding | Layer | Head
