"""Checks whether an adapter's copy of the embedding or the LM head equals the model's.

An adapter may arrive when the model's weights are quantised or on another machine, and may have
been trained in another precision. So a model keeps a sketch of each of those matrices: a few random
projections of each row.
"""

import math
import re
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serve_app.checkpoints.formats.files import reading
from serve_app.checkpoints.formats.stored import Stored, Tensors

Sketch = NDArray[np.float32]
"""[rows, projections + 1]. The last column is how far rounding may have moved the projections."""

SKETCH_FILE = "sketches.npz"
AT_EITHER_END = re.compile(r".*\.(wte|embed_in)\.weight|lm_head\.(weight|bias)")
_PROJECTIONS = 8
_ROWS_AT_ONCE = 1024
_SUMMING_ERROR = 2**-18
_FLOAT16_STEP = 2**-24
"""The spacing of float16's smallest values."""


def sketch_ends(tensors: Tensors) -> dict[str, Sketch]:
    """Map the names of the embedding's and LM head's tensors to their sketches.

    A quantised tensor is skipped, since its rounding could hide a change.
    """
    return {
        name: sketch(stored)
        for name, stored in tensors.items()
        if AT_EITHER_END.fullmatch(name) and not stored.form
    }


def sketch(stored: Stored) -> Sketch:
    pieces = stored.read().reshape(stored.shape[0], -1).split(_ROWS_AT_ONCE)
    width = pieces[0].shape[1]
    # Sketches are saved, so use RandomState: NumPy promises that its numbers never change.
    signs = np.random.RandomState(0).choice([-1.0, 1.0], (width, _PROJECTIONS))
    directions = torch.from_numpy(signs).float()
    relative, absolute = _rounding_error(pieces)
    rows = []
    for piece in map(Tensor.float, pieces):
        slack = relative * piece.norm(dim=1, keepdim=True) + absolute * math.sqrt(width)
        rows.append(torch.cat([piece @ directions, slack], dim=1))
    return torch.cat(rows).numpy()


def same_rows(one: Sketch, other: Sketch) -> bool:
    """Return whether two sketches agree in every row, within their rounding errors."""
    distances = np.sqrt(np.square(one[:, :-1] - other[:, :-1]).mean(axis=1))
    return bool((distances <= np.maximum(one[:, -1], other[:, -1])).all())


def write_sketches(path: Path, sketches: dict[str, Sketch]) -> None:
    np.savez(path, allow_pickle=False, **sketches)


def read_sketches(path: Path) -> dict[str, Sketch]:
    with reading(path), np.load(path) as saved:
        return {name: saved[name].reshape(-1, _PROJECTIONS + 1) for name in saved.files}


def _rounding_error(pieces: tuple[Tensor, ...]) -> tuple[float, float]:
    """Return the relative and absolute rounding error of a matrix, given as chunks of its rows.

    The error is bfloat16's or float16's if every value is exact in that type, and otherwise that of
    float32 sums. The dtype is ignored, since trainers widen 16-bit weights to float32.
    """
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(piece.to(dtype).to(piece.dtype), piece) for piece in pieces):
            return torch.finfo(dtype).eps, _FLOAT16_STEP
    return _SUMMING_ERROR, 0
