"""Steps on one GPU: through a graph where one fits, and launch by launch otherwise."""

from dataclasses import replace

import torch
from torch import Tensor

from serve_app.model.batch import HostBatch
from serve_app.model.executor import Carried, LocalExecutor
from serve_app.model.gpu.graphs import DecodeGraphs
from serve_app.model.gpu.memory import COPY_BYTES
from serve_app.model.kv import copy_blocks
from serve_app.model.transfer import upload


class GpuExecutor(LocalExecutor):
    asynchronous = True
    graphs: DecodeGraphs | None = None

    @torch.inference_mode()
    def run(self, batch: HostBatch, carried: Carried | None = None) -> Tensor:
        if len(batch.copies):
            self._copy(upload(torch.tensor(batch.copies), self.kv.device))
            batch = replace(batch, copies=batch.copies[:0])
        if self.graphs is None or not self.graphs.takes(batch):
            return super().run(batch, carried)
        placed = self.graphs.load(batch)
        return self.graphs.transform(self._embed(placed, carried))[placed.output_rows]

    def _copy(self, copies: Tensor) -> None:
        """A few layers at a time: a batch full of beams would otherwise take a gigabyte."""
        layer_bytes = len(copies) * self.kv[0, :, 0].nbytes
        for layers in self.kv.split(max(1, COPY_BYTES // layer_bytes)):
            copy_blocks(layers, copies)

    def describe(self) -> str:
        graphs = f", CUDA graphs up to {self.graphs.buckets[-1]} tokens" if self.graphs else ""
        return super().describe() + graphs
