"""Rules out the tokens that a row's grammar or `allowed_token_ids` does not allow."""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from serve_app.engine.sampling.penalties import LogitRow
from serve_app.engine.sampling.transfer import upload


def apply_masks(logits: Tensor, rows: list[tuple[int, LogitRow]]) -> None:
    """In place. The masks cross to the device as bits."""
    masks = {
        index: mask for index, row in rows if (mask := _mask(row, logits.shape[1])) is not None
    }
    if masks:
        packed = upload(np.stack(list(masks.values())), logits, torch.uint8)
        shifts = functional.embedding(packed.int(), _shifts_of_bytes(logits.device)).flatten(1)
        logits.index_add_(0, upload(list(masks), logits), shifts[:, : logits.shape[1]])


def _mask(row: LogitRow, vocab_size: int) -> np.ndarray | None:
    cursors = row.generation.cursors
    given = (row.generation.request.allowed, cursors and cursors[row.branch].mask_after(row.output))
    masks = [np.frombuffer(mask, np.uint8, -(-vocab_size // 8)) for mask in given if mask]
    return masks[0] & masks[-1] if masks else None


@cache
def _shifts_of_bytes(device: torch.device) -> Tensor:
    bits = (torch.arange(256)[:, None] >> torch.arange(8)) & 1
    return bits.float().log().to(device)
