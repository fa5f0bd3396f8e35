"""The synthetic steps on which the kernels are timed. They scale with the GPU and the context."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from serve_app.model.batch import to_device
from serve_app.model.config import BLOCK_SIZE
from serve_app.model.dummy_batches import Span, dummy_batch
from serve_app.model.gpu.device import Gpu
from serve_app.model.gpu.random_inputs import Noise
from serve_app.model.gpu.tiles import Plan
from serve_app.model.gpu.tuner.timing import copies_to_rotate
from serve_app.model.gpu.tuning import SINGLE_TOKENS
from serve_app.model.kv import BeamOrigins, allocate_kv, block_bytes
from serve_app.model.plain.cache import write

if TYPE_CHECKING:
    from serve_app.model.gpu.fused import FusedBackend

_BEAMS = 4


def attention_workloads(kernel: str, processors: int, context: int) -> dict[str, list[Span]]:
    """Return the named workloads for the "decode", "shared" or "prefill" kernel."""
    short, long = (max(context // share, SINGLE_TOKENS + 1) for share in (8, 2))
    many, several = max(processors // 2, 2), max(processors // 8, 1)
    if kernel == "decode":
        sizes = [(1, short), (many, short), (several, long)]
        return {f"{count} x {keys} tokens": [Span(keys, 1)] * count for count, keys in sizes}
    if kernel == "prefill":
        sizes = [(1, long), (several, short)]
        return {f"{count} x {new} tokens": [Span(0, new)] * count for count, new in sizes}
    beams = Span(long + 2 * BLOCK_SIZE, 1, branches=_BEAMS, prefix=long, beams=True)
    return {f"{count} x {_BEAMS} beams on {long} tokens": [beams] * count for count in (1, several)}


class AttentionStep:
    """Random inputs for one layer's attention, with enough KV caches to keep the L2 cache cold."""

    def __init__(self, gpu: Gpu, backend: "FusedBackend", spans: Sequence[Span]) -> None:
        noise, head_size = Noise(backend.device), backend.config.head_size
        self.host = dummy_batch(spans, backend.sinks)
        self.batch = to_device(self.host, backend.device)
        columns = 3 * backend.heads * head_size + backend.inner
        self.projected = noise(len(self.host.tokens), columns).to(backend.product_dtype)
        blocks = int(self.host.block_tables.max()) + 1
        self.origins = BeamOrigins(blocks, backend.device).slots

        block = allocate_kv(backend, 1, 1)
        offsets = torch.arange(BLOCK_SIZE, device=backend.device)
        for half in block[0]:
            write(half, offsets * 0, offsets, noise(BLOCK_SIZE, backend.heads, head_size))
        copies = copies_to_rotate(gpu, blocks * block_bytes(backend, 1))
        self.caches = allocate_kv(backend, copies, blocks).copy_(block).unbind()

    def plan(self, backend: "FusedBackend") -> Plan:
        """Plan the step's attention with as many programs as a CUDA graph would launch.

        A graph's grid is fixed, and the timing must include the cost of its idle programs.
        """
        plan = backend.plan(self.host, self.batch, self.origins)
        rows = len(self.host.tokens)
        spare = backend.cutter.spare_tiles(rows, shared=len(self.host.beams) > 0)
        return plan._replace(programs=rows + spare) if plan.programs else plan
