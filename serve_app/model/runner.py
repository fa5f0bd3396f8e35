"""The model runner: the engine's interface to a loaded model, and its one-device implementation."""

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
"""A function of (logits, shaping, keys) that returns [rows, 1] sampled tokens.

The logits are contiguous, and the keys are those of `gumbel_noise`. Each row of `shaping` has the
temperature (0 for greedy), 1 - top_p, log(min_p), and the lowest logit that top_k keeps."""


class ModelRunner(ABC):
    """Runs the model on a step's batch, and owns its weights and KV cache."""

    blocks: int
    """The number of blocks in the KV cache, including the padding block."""
    default_batch_size = USUAL_BATCH_SIZE
    """The `max_batch_size` that suits this device, used if the settings give none."""
    asynchronous = False
    """Whether `run` returns before the device has finished, and accepts `Carried` inputs."""
    sample_tokens: SamplingKernel | None = None
    """The back end's sampling kernel, if it has one.

    The caller must compare it with plain torch before use.
    """

    @abstractmethod
    def run(self, batch: HostBatch, carried: Carried | None = None) -> Tensor:
        """Run one step.

        Return the hidden states of `batch.output_rows`, followed by those of each of the batch's
        reads. They are valid until the next step.
        """

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Return a new tensor of float32 logits for at most LOGIT_ROWS hidden states."""

    @abstractmethod
    def final_states(self, hidden: Tensor) -> Tensor:
        """Return the hidden states after the final LayerNorm, in float32."""

    def stage_adapter(self, weights: AdapterWeights) -> Callable[[int], None]:
        """Do the slow part of loading a LoRA adapter. Safe to call from any thread.

        Returns a function that puts the adapter in a given slot, for all steps launched afterwards.
        """
        raise NotImplementedError

    def fence(self) -> Callable[[], None]:
        """Return a function that waits for the steps and downloads queued so far."""
        return lambda: None

    def progress(self) -> int:
        """Return a counter that grows during a step, to tell a slow step from a stuck step."""
        return 0

    def describe(self) -> str:
        """Name the kernels in use, for the start-up log."""
        return type(self).__name__


LOGIT_ROWS = 256
"""The most rows of logits that are computed at once. This bounds their memory."""
CPU_PROMPT_ROWS = 128
"""The same for a prompt's logits on a CPU.

Below 32 MB, glibc's malloc uses the same memory again. A larger tensor is mapped afresh each time,
and its page faults take about 4% of the time to score a prompt.
"""


def prompt_logit_rows(hidden: Tensor) -> int:
    """Return how many of a prompt's hidden states to put through the head at once."""
    return CPU_PROMPT_ROWS if hidden.is_cpu else LOGIT_ROWS


class LocalRunner(ModelRunner):
    """The runner for a model whose weights and KV cache are on one device in this process."""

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
        hidden = self._embed(placed, carried)
        tap = self.model.backend.tap(batch) if batch.taps else None
        self.model.transform(hidden, self.kv, placed, plan, adapt, tap)
        outputs = hidden.index_select(0, placed.output_rows)
        return tap.result(outputs, batch) if tap else outputs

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
