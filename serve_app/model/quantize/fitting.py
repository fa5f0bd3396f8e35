"""Two calibrated int4 quantisers: `weighted` is quick, and `compensated` is more accurate.

Both correct the bias for the error on the mean input, which costs nothing at run time.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from serve_app.model.config import INT4_GROUP
from serve_app.model.quantize import int4, restored, rows_at_once, widened
from serve_app.model.weights import Matrix, stacked

Fit = Callable[[Matrix, Tensor], Matrix]
"""A function that quantises a matrix, given float32 [tokens, inputs] that it may overwrite."""

_DAMPING = 0.1
"""The fraction of the mean variance that is added to each input's variance.

A calibration sample never shows an input's whole range."""
_BLOCK = 2048
_VALUES_AT_ONCE = 2**26


def weighted(matrix: Matrix, inputs: Tensor) -> Matrix:
    """Quantise a matrix to int4 by rounding, with scales that favour high-variance inputs."""
    mean, importance = _centre(inputs)

    def fitted(rows: Matrix) -> Matrix:
        exact = restored(rows).weight.float()
        result = int4.rounded(Matrix(exact, rows.bias), importance)
        return replace(result, bias=rows.bias.float() - widened(result).sub_(exact) @ mean)

    return stacked([fitted(rows) for rows in matrix.slices(rows_at_once(matrix))])


def compensated(matrix: Matrix, inputs: Tensor) -> Matrix:
    """Quantise a matrix to int4 a column at a time, adjusting the other columns for the error.

    This is GPTQ in its LDL form, which needs no inverse. The inputs of highest variance go first.
    """
    mean, importance = _centre(inputs)
    order = importance.argsort(stable=True)
    feedback = _feedback(inputs[:, order], importance[order])

    def fitted(rows: Matrix) -> Matrix:
        exact = restored(rows)
        pieces = exact.slices(rows_at_once(exact))
        scale = torch.cat([int4.best_scales(piece.weight, importance) for piece in pieces])
        errors = exact.weight.T[order].float().contiguous()
        rounding = _Rounding(errors, scale.T.float().contiguous(), order // INT4_GROUP, feedback)
        rounding.settle(0, len(order))
        weight = int4.pack((rounding.levels[order.argsort()] + int4.ZERO).T)
        return Matrix(weight, rows.bias.float() + mean[order] @ errors, scale)

    return stacked([fitted(rows) for rows in matrix.slices(_VALUES_AT_ONCE // len(order))])


def _centre(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Subtract the mean from `inputs` in place. Return the mean and the damped variances."""
    mean = inputs.mean(0)
    variance = inputs.sub_(mean).square().mean(0)
    return mean, variance + _DAMPING * variance.mean().clamp(min=1e-12)


def _feedback(inputs: Tensor, diagonal: Tensor) -> Tensor:
    """Return GPTQ's error feedback matrix, from the Cholesky factor of the inputs' covariance.

    Entry [j, k], for k < j, is the share of input j's rounding error that is added to input k's
    weights. `diagonal` has the damped variances.
    """
    covariance = torch.zeros(len(diagonal), len(diagonal))
    for start in range(0, len(diagonal), _BLOCK):  # The factorisation reads only the lower half.
        end = start + _BLOCK
        covariance[start:end, :end] = inputs[:, start:end].T @ inputs[:, :end] / len(inputs)
    covariance.diagonal().copy_(diagonal)
    factor: Tensor = torch.linalg.cholesky(covariance)
    return factor.div_(factor.diagonal().clone())


class _Rounding:
    """GPTQ's rounding of [inputs, outputs] weights, from the last input to the first.

    Each weight is overwritten with its quantisation error.
    """

    def __init__(self, weights: Tensor, scales: Tensor, groups: Tensor, feedback: Tensor) -> None:
        self.errors = weights
        self.targets = weights.clone()
        self.scales = scales
        self.inverses = int4.inverse(scales)
        self.groups = groups.tolist()
        self.feedback = feedback
        self.levels = torch.empty(weights.shape, dtype=torch.int8)

    def settle(self, start: int, end: int) -> None:
        """Quantise the weights of inputs `start` up to `end`.

        The range is halved recursively, so that most of the error feedback is done in large
        matmuls.
        """
        if end - start == 1:
            group = self.groups[start]
            self.levels[start] = chosen = int4.nearest(self.targets[start], self.inverses[group])
            self.errors[start].addcmul_(chosen, self.scales[group], value=-1)
            return
        middle = (start + end) // 2
        self.settle(middle, end)
        shares = self.feedback[middle:end, start:middle].T
        self.targets[start:middle].addmm_(shares, self.errors[middle:end])
        self.settle(start, middle)
