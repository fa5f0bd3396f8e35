"""The fused weights that checkpoints yield and the model consumes, a part at a time.

A model is one `Embedding`, then each `Layer` in order, then one `Head`.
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
    """`x @ weight.T + bias`. The weight's type tells how it is quantised: uint8 is int4."""

    weight: Tensor
    bias: Tensor
    scale: Tensor | None = None
    """The factor that restores each row; for int4, a float16 one for each group in it."""
    rotation: int = 0
    """If not 0, inputs need a normalised Hadamard transform in groups of this width first."""
    packed_from: tuple[int, int] | None = None
    """If `weight` is in the order of this processor's kernels, the shape that it had before."""
    offset: Tensor | None = None
    """For int4, a float16 to add to each group. Only other programs' files have it."""

    @property
    def shape(self) -> tuple[int, int]:
        outputs, stored = self.weight.shape
        return self.packed_from or (outputs, stored * (1 + (self.weight.dtype == torch.uint8)))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        """With each of its tensors changed. All of them have a row for each output."""
        fields = vars(self).items()
        changed: dict[str, Any] = {n: change(v) for n, v in fields if isinstance(v, Tensor)}
        return replace(self, **changed)

    def slices(self, rows: int) -> Iterator["Matrix"]:
        for start in range(0, len(self.weight), rows):
            yield self.map(itemgetter(slice(start, start + rows)))


def stacked(matrices: Sequence[Matrix], dim: int = 0) -> Matrix:
    """Matrices of one kind, as one with all their outputs or, summed, with all their inputs."""

    def join(tensors: list[Tensor | None]) -> Tensor | None:
        """A matrix with no offsets has offsets of 0."""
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
    """With `scale`, as in an int4 matrix."""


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
    output: Matrix | None
    """The LM head, if the model has one."""


Part = Embedding | Layer | Head
