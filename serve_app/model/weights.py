"""The fused weights that checkpoint readers yield and the model consumes.

A model is a sequence of "parts", which are loaded one at a time: one `Embedding`, then each decoder
`Layer` in order, then one `Head`, which has the final LayerNorm and the LM head.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Matrix:
    """A linear layer, `x @ weight.T + bias`.

    The weight's dtype gives its quantisation: uint8 is int4.
    """

    weight: Tensor
    bias: Tensor
    scale: Tensor | None = None
    """The dequantisation scale of each row, or for int4 a float16 scale for each group of a row."""
    rotation: int = 0
    """If not 0, inputs must first get a normalised Hadamard transform in groups of this width."""
    packed_from: tuple[int, int] | None = None
    """The original shape, if `weight` has been packed for this processor's CPU kernels."""
    offset: Tensor | None = None
    """For int4, a float16 to add to each group. Only other programs' checkpoints have offsets."""

    @property
    def shape(self) -> tuple[int, int]:
        """The (outputs, inputs) of the layer, however its weight is stored."""
        outputs, stored = self.weight.shape
        return self.packed_from or (outputs, stored * (1 + (self.weight.dtype == torch.uint8)))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        """Return a copy with `change` applied to each tensor. Every tensor has a row per output."""
        fields = vars(self).items()
        changed: dict[str, Any] = {n: change(v) for n, v in fields if isinstance(v, Tensor)}
        return replace(self, **changed)

    def slices(self, rows: int) -> Iterator["Matrix"]:
        for start in range(0, len(self.weight), rows):
            yield self.map(itemgetter(slice(start, start + rows)))


def stacked(matrices: Sequence[Matrix], dim: int = 0) -> Matrix:
    """Concatenate matrices of one quantisation, along their outputs (`dim` 0) or inputs (`dim` 1).

    Along the inputs, the result computes the sum of the matrices' outputs, so biases are added.
    """

    def join(tensors: list[Tensor | None]) -> Tensor | None:
        """Concatenate the matrices' scales or offsets. Missing offsets count as zeros."""
        if all(tensor is None for tensor in tensors):
            return None
        scales = [matrix.scale for matrix in matrices if matrix.scale is not None]
        pairs = zip(tensors, scales, strict=True)
        return torch.cat(
            [torch.zeros_like(like) if own is None else own for own, like in pairs], dim
        )

    biases = [matrix.bias for matrix in matrices]
    return replace(
        matrices[0],
        weight=torch.cat([matrix.weight for matrix in matrices], dim),
        bias=reduce(torch.add, biases) if dim else torch.cat(biases),
        scale=join([matrix.scale for matrix in matrices]),
        offset=join([matrix.offset for matrix in matrices]),
    )


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Embedding:
    weight: Tensor
    scale: Tensor | None = None
    offset: Tensor | None = None
    """`scale` and `offset` are set for an int4 table, and mean the same as in `Matrix`."""


@dataclass(frozen=True)
class Layer:
    norm: Norm
    expand: Matrix
    """q, k, v and fc_in stacked: [3 * width + inner, width]. Rotary pairs are adjacent rows."""
    contract: Matrix
    """out_proj and fc_out side by side: [width, width + inner]."""


@dataclass(frozen=True)
class Head:
    norm: Norm
    output: Matrix | None
    """The LM head, if the model has one."""


Part = Embedding | Layer | Head
