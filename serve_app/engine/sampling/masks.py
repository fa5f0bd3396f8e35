"""Rules out the tokens that a row's grammar or `allowed_token_ids` does not allow."""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from serve_app.engine.sampling.rows import LogitRow
from serve_app.model.transfer import upload


def apply_masks(logits: Tensor, rows: list[LogitRow]) -> bool:
    """Set the logits of disallowed tokens to -inf in place, and return whether any row has a mask.

    The masks are uploaded as bits, and expanded on the device.
    """
    masks = {row.place: mask for row in rows if (mask := _mask(row, logits.shape[1])) is not None}
    if masks:
        packed = upload(np.stack(list(masks.values())), logits.device)
        shifts = functional.embedding(packed.int(), _shifts_of_bytes(logits.device)).flatten(1)
        logits.index_add_(0, upload(list(masks), logits.device), shifts[:, : logits.shape[1]])
    return bool(masks)


def _mask(row: LogitRow, vocab_size: int) -> np.ndarray | None:
    """Return the intersection of a row's grammar mask and allowed tokens, or None for neither."""
    given = (row.state.request.allowed, row.state.masking.masks.get(row.mask_key))
    masks = [np.frombuffer(mask, np.uint8, -(-vocab_size // 8)) for mask in given if mask]
    return masks[0] & masks[-1] if masks else None


@cache
def _shifts_of_bytes(device: torch.device) -> Tensor:
    """Return a [256, 8] table that maps a byte of a token bitmask to eight logit offsets.

    The offset is 0 for a set bit, and -inf for a clear bit.
    """
    bits = (torch.arange(256)[:, None] >> torch.arange(8)) & 1
    return upload(bits.float().log(), device)
