"""Runs steps on one GPU: as a CUDA graph if the batch fits one, and kernel by kernel otherwise."""

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from serve_app.model.batch import Carried, HostBatch, to_device
from serve_app.model.gpu.checks import check_replay
from serve_app.model.gpu.graphs import DecodeGraphs
from serve_app.model.gpu.memory import COPY_BYTES
from serve_app.model.kv import copy_blocks
from serve_app.model.runner import LocalRunner
from serve_app.model.transfer import fence, upload

log = logging.getLogger(__name__)


class GpuRunner(LocalRunner):
    """The model runner for one GPU."""

    asynchronous = True
    graphs: DecodeGraphs | None = None

    @torch.inference_mode()
    def run(self, batch: HostBatch, carried: Carried | None = None) -> Tensor:
        if len(batch.copies):
            self._copy(upload(batch.copies, self.kv.device))
        if len(batch.beams):
            self.origins.reorder(batch, carried)
        if self.graphs and self.graphs.takes(batch):
            return self._replay(self.graphs, batch, carried)
        placed = to_device(batch, self.kv.device)
        plan = self.model.backend.plan(batch, placed, self.origins.slots)
        return self._forward(batch, placed, plan, carried)

    def _replay(self, graphs: DecodeGraphs, batch: HostBatch, carried: Carried | None) -> Tensor:
        placed = graphs.load(batch)
        hidden = self._embed(placed, carried)
        if not graphs.is_captured:
            # These trial runs write only the step's own KV slots, which the real run writes again.
            try:
                graphs.capture(partial(check_replay, graphs, hidden, self.model.backend.dtype))
            except Exception as error:
                log.warning(
                    "A CUDA graph with taps failed its check (%r); running without it", error
                )
        outputs = graphs.replay(hidden).index_select(0, placed.output_rows)
        return graphs.tap.result(outputs, batch) if batch.taps else outputs

    def fence(self) -> Callable[[], None]:
        return fence(self.kv.device)

    def describe(self) -> str:
        graphs = f", CUDA graphs up to {self.graphs.buckets[-1]} tokens" if self.graphs else ""
        return super().describe() + graphs

    def _copy(self, copies: Tensor) -> None:
        """Copy KV blocks by (source, destination) pairs, a few layers at a time.

        With all layers at once, many sequences forking in one step would need a gigabyte of
        temporary memory.
        """
        layer_bytes = len(copies) * self.kv[0, :, 0].nbytes
        for layers in self.kv.split(max(1, COPY_BYTES // layer_bytes)):
            copy_blocks(layers, copies)
