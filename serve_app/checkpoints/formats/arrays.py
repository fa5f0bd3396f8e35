"""Reads NumPy's .npy format, including bfloat16, which NumPy stores as two untyped bytes."""

from typing import IO

import numpy as np
import torch
from torch import Tensor

from serve_app.checkpoints.formats.stored import Shape
from serve_app.errors import CheckpointError

_DTYPES = {"V2": torch.bfloat16, "f2": torch.float16, "f4": torch.float32, "f8": torch.float64}


def read_header(file: IO[bytes]) -> tuple[Shape, torch.dtype | None]:
    """Return an array's shape, and its dtype or None if the array does not hold floats."""
    old = np.lib.format.read_magic(file) == (1, 0)
    parse = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    shape, _, dtype = parse(file)
    return shape, _DTYPES.get(dtype.str[1:])


def read_array(file: IO[bytes], where: object) -> Tensor:
    array = np.lib.format.read_array(file, allow_pickle=False)
    dtype = _DTYPES.get(array.dtype.str[1:])
    if dtype is None:
        raise CheckpointError(f"{where} holds {array.dtype}. Save it as 16- or 32-bit floats")
    if dtype == torch.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(dtype)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
