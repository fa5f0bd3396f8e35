"""What the engine needs of a loaded model, and the plain way to provide it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from serve_app.model.adapters.weights import AdapterWeights
from serve_app.model.batch import Carried, DeviceBatch, HostBatch, to_device
from serve_app.model.gptj import GPTJ
from serve_app.model.kv import BeamOrigins, allocate_kv, copy_blocks
from serve_app.settings.engine import USUAL_BATCH_SIZE

SamplingKernel = Callable[[Tensor, Tensor, Tensor], Tensor]
"""[rows, 1] tokens from contiguous logits, their shaping, and their keys for `gumbel_noise`.

A row of shaping is the temperature or 0 for greedy, 1 - top_p, log(min_p), and the lowest logit
that top_k keeps.
"""


class ModelRunner(ABC):
    """Runs the model on a step's batch, and owns its weights and KV cache."""

    blocks: int
    """Blocks in the KV cache, the padding block included."""
    default_batch_size = USUAL_BATCH_SIZE
    """The `max_batch_size` that suits this device, for when the settings name none."""
    asynchronous = False
    """Whether `run` returns while the device works on, and can be given carried tokens."""
    sample_tokens: SamplingKernel | None = None
    """A kernel that samples, if there is one. It has yet to be checked."""

    @abstractmethod
    def run(self, batch: HostBatch, carried: Carried | None = None) -> Tensor:
        """One step. Returns the hidden states of `batch.output_rows`, valid until the next."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """New float32 logits for at most LOGIT_ROWS hidden states."""

    @abstractmethod
    def final_states(self, hidden: Tensor) -> Tensor:
        """Hidden states after the final norm, in float32."""

    def stage_adapter(self, weights: AdapterWeights) -> Callable[[int], None]:
        """Do the slow part of loading an adapter, on any thread.

        What it returns puts the adapter in a slot, for the steps launched from then on.
        """
        raise NotImplementedError

    def fence(self) -> Callable[[], None]:
        """Returns a function that waits for the steps and downloads queued so far."""
        return lambda: None

    def progress(self) -> int:
        """A count that grows within a step, by which a long one is told from a stuck one."""
        return 0

    def describe(self) -> str:
        """The paths in use, for the start-up log."""
        return type(self).__name__


LOGIT_ROWS = 256
"""Logits are made this many rows at a time, which bounds their memory."""


class LocalRunner(ModelRunner):
    """A whole model on one device."""

    def __init__(self, model: GPTJ, blocks: int) -> None:
        self.model = model
        self.blocks = blocks
        self.kv = allocate_kv(model.backend, len(model.blocks), blocks)
        self.origins = BeamOrigins(blocks, self.kv.device)
        self.sample_tokens = getattr(model.backend, "sample_tokens", None)

    @torch.inference_mode()
    def run(self, batch: HostBatch, carried: Carried | None = None) -> Tensor:
        placed = to_device(batch, self.kv.device)
        copy_blocks(self.kv, placed.copies)
        if len(batch.beams):
            self.origins.reorder(batch, carried, self.kv)
        return self._forward(batch, placed, self.model.backend.plan(batch, placed), carried)

    def stage_adapter(self, weights: AdapterWeights) -> Callable[[int], None]:
        assert self.model.adapters
        staged = self.model.adapters.stage(weights)
        return torch.inference_mode()(partial(self.model.adapters.load, weights=staged))

    def _forward(
        self, batch: HostBatch, placed: DeviceBatch, plan: Any, carried: Carried | None
    ) -> Tensor:
        slots = self.model.adapters if len(batch.adapters) else None
        adapt = slots.select(batch.adapters, placed.adapters) if slots else None
        hidden = self.model.transform(self._embed(placed, carried), self.kv, placed, plan, adapt)
        return hidden.index_select(0, placed.output_rows)

    def _embed(self, batch: DeviceBatch, carried: Carried | None) -> Tensor:
        if carried:
            carried.fill_in(batch.tokens)
        return self.model.embed(batch)

    def progress(self) -> int:
        return self.model.layers_run

    @torch.inference_mode()
    def logits(self, hidden: Tensor) -> Tensor:
        return self.model.logits(hidden)

    @torch.inference_mode()
    def final_states(self, hidden: Tensor) -> Tensor:
        return self.model.final_states(hidden)

    def describe(self) -> str:
        return self.model.backend.describe()
