"""Small values on their way between the sampler and the device."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from serve_app.model import transfer
from serve_app.model.executor import Executor

Columns = list[tuple[list[float], ...]]


def upload(values: Any, like: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    return transfer.upload(torch.as_tensor(values, dtype=dtype), like.device)


def fetch(executor: Executor, *columns: Tensor) -> Callable[[], Columns]:
    """Several [rows, n] tensors in one transfer, by row. Token ids are exact in float32."""
    bounds = list(pairwise(accumulate((column.shape[1] for column in columns), initial=0)))
    wait = executor.download(torch.cat([column.float() for column in columns], dim=1))

    def by_row() -> Columns:
        table = wait().numpy()
        return list(zip(*(table[:, start:end].tolist() for start, end in bounds), strict=True))

    return by_row
