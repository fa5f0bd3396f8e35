"""Values on their way between the host and a device, without either waiting for the other."""

from collections.abc import Callable

import torch
from torch import Tensor


def upload(values: Tensor, device: torch.device) -> Tensor:
    # From ordinary memory, CUDA may first wait for all the work that it has queued.
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values


def download(values: Tensor) -> Callable[[], Tensor]:
    """Starts the copy. What it returns waits for that, and for no work that is queued later."""
    if not values.is_cuda:
        return lambda: values
    host, arrival = values.to("cpu", non_blocking=True), torch.cuda.Event()
    arrival.record()

    def wait() -> Tensor:
        arrival.synchronize()
        return host

    return wait
