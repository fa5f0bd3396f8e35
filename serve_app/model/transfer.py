"""Asynchronous copies between the host and a device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def pinned(values: Tensor, device: torch.device) -> Tensor:
    """Return `values` in pinned memory if `device` is a GPU.

    A copy to a GPU from unpinned memory may first wait for all queued work.
    """
    return values.pin_memory() if device.type == "cuda" else values


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy a list, array or tensor to the device.

    On a CPU the result may share the input's memory.
    """
    # torch warns of read-only arrays, such as those from the object store.
    if isinstance(values, np.ndarray) and not values.flags.carray:
        values = values.copy()
    host = torch.as_tensor(values, dtype=dtype)
    return host if device.type == "cpu" else pinned(host, device).to(device, non_blocking=True)


def upload_together(arrays: Sequence[NDArray[np.int64]], device: torch.device) -> list[Tensor]:
    """Upload several int64 arrays in one copy. Each is 16-byte aligned, as the kernels require."""
    if device.type == "cpu":
        return [upload(array, device) for array in arrays]
    pieces = []
    for array in arrays:
        pieces += [array.ravel(), np.zeros(array.size % 2, np.int64)]
    placed = upload(np.concatenate(pieces), device).split([len(piece) for piece in pieces])
    return [
        flat if array.ndim == 1 else flat.view(array.shape)
        for flat, array in zip(placed[::2], arrays, strict=True)
    ]


def download(values: Tensor) -> Tensor:
    """Start a copy to the host. The result is valid once a later `fence` has been waited for."""
    return values.to("cpu", non_blocking=True)


def fence(device: torch.device) -> Callable[[], None]:
    """Return a function that waits for the work queued so far, and not for work queued later."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event()
    event.record()
    return event.synchronize
