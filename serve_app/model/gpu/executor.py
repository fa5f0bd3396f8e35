"""Steps on one GPU: through a graph where one fits, and launch by launch otherwise."""

from dataclasses import replace

import torch
from torch import Tensor

from serve_app.model.batch import HostBatch
from serve_app.model.executor import LocalExecutor
from serve_app.model.gpu.graphs import DecodeGraphs
from serve_app.model.gpu.memory import COPY_BYTES
from serve_app.model.kv import copy_blocks


class GpuExecutor(LocalExecutor):
    graphs: DecodeGraphs | None = None

    @torch.inference_mode()
    def run(self, batch: HostBatch) -> Tensor:
        if len(batch.copies):
            self._copy(torch.tensor(batch.copies).to(self.kv.device, non_blocking=True))
            batch = replace(batch, copies=batch.copies[:0])
        if self.graphs is None or not self.graphs.takes(batch):
            return super().run(batch)
        placed = self.graphs.load(batch)
        return self.graphs.transform(self.model.embed(placed))[placed.output_rows]

    def _copy(self, copies: Tensor) -> None:
        """A few layers at a time: a batch full of beams would otherwise take a gigabyte."""
        layer_bytes = len(copies) * self.kv[0, :, 0].nbytes
        for layers in self.kv.split(max(1, COPY_BYTES // layer_bytes)):
            copy_blocks(layers, copies)

    def describe(self) -> str:
        graphs = f", CUDA graphs up to {self.graphs.buckets[-1]} tokens" if self.graphs else ""
        return super().describe() + graphs
