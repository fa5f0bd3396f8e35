"""Values on their way between the host and the device."""

from typing import Any

import torch
from torch import Tensor


def upload(values: Any, like: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    """Host values on the device of `like`, without waiting for it."""
    return torch.tensor(values, dtype=dtype).to(like.device, non_blocking=True)


def fetch(*columns: Tensor) -> list[tuple[list[float], ...]]:
    """Several [rows, n] tensors in one transfer, by row. Token ids are exact in float32."""
    joined = torch.cat([column.float() for column in columns], dim=1).cpu()
    parts = joined.split([column.shape[1] for column in columns], dim=1)
    return list(zip(*(part.tolist() for part in parts), strict=True))
