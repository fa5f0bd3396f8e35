"""What the engine needs of a loaded model, and the plain way to provide it."""

from typing import Protocol

import torch
from torch import Tensor

from serve_app.model.batch import HostBatch, to_device
from serve_app.model.gptj import GPTJ
from serve_app.model.kv import allocate_kv, copy_blocks


class Executor(Protocol):
    blocks: int
    """Blocks in the KV cache, the padding block included."""

    def run(self, batch: HostBatch) -> Tensor:
        """One step. Returns the hidden states of `batch.output_rows`, valid until the next."""

    def logits(self, hidden: Tensor) -> Tensor:
        """New float32 logits for at most LOGIT_ROWS hidden states."""

    def describe(self) -> str:
        """The paths in use, for the start-up log."""


LOGIT_ROWS = 256
"""Logits are made this many rows at a time, which bounds their memory."""


class LocalExecutor:
    """A whole model on one device."""

    def __init__(self, model: GPTJ, blocks: int) -> None:
        self.model = model
        self.blocks = blocks
        self.kv = allocate_kv(model.backend, len(model.blocks), blocks)

    @torch.inference_mode()
    def run(self, batch: HostBatch) -> Tensor:
        model, placed = self.model, to_device(batch, self.kv.device)
        copy_blocks(self.kv, placed.copies)
        plan = model.backend.plan(batch, placed)
        return model.transform(model.embed(placed), self.kv, placed, plan)[placed.output_rows]

    @torch.inference_mode()
    def logits(self, hidden: Tensor) -> Tensor:
        return self.model.logits(hidden)

    def describe(self) -> str:
        return self.model.backend.describe()
