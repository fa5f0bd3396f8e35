"""Finds the highest values in each row of logits."""

import math

import torch
from torch import Tensor

_LONGEST_RUN = 128
_SHORTEST_RUN = 32
_LEAST_SAVING = 8
"""Runs are used only if they leave at most one in this many columns to search."""


def top_of(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each row's `count` highest values and their columns, as `topk` does.

    On a CPU, a maximum is vectorised and `topk` is not. So a row is cut into runs, and only the
    `count` runs with the highest maxima are searched. Equal values may come in any order.
    """
    rows, width = values.shape
    run = math.gcd(width, _LONGEST_RUN)
    if not (values.is_cpu and run >= _SHORTEST_RUN and 0 < count * run * _LEAST_SAVING <= width):
        return values.topk(count)
    starts = values.view(rows, width // run, run).amax(2).topk(count).indices * run
    columns = (starts[:, :, None] + torch.arange(run)).flatten(1)
    best, places = values.gather(1, columns).topk(count)
    return best, columns.gather(1, places)
