"""Estimates the most tokens a second that this machine's memory bandwidth and arithmetic allow."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

from benchmarks.workloads import Workload
from serve_app.model.config import QUANTISED_BYTES, ModelConfig
from serve_app.model.cpu.backend import cpu_backend
from serve_app.model.cpu.native import allocate
from serve_app.model.cpu.products import onednn_product
from serve_app.model.weights import Matrix

PRECISIONS = ("bfloat16", "int8", "int4")
STREAMED_BYTES = 2**30
WEIGHT_BYTES = {**QUANTISED_BYTES, "bfloat16": 1.5}
"""The bytes that the kernels read for each weight. They compress bfloat16 to 12 bits."""


def _best_rate(amount: float, action: Callable[[], object], tries: int = 8) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return amount / min(seconds() for _ in range(tries))


@dataclass
class Bounds:
    """The best bandwidth and arithmetic rates that torch's kernels or ours have reached so far."""

    config: ModelConfig
    bytes_read: float = 0
    operations: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PRECISIONS, 0.0))
    reads: list[float] = field(default_factory=list)
    """The best bandwidth in each call of `measure`. On a shared machine it varies widely."""

    def measure(self) -> None:
        backend = cpu_backend(self.config, torch.bfloat16, sinks=0)
        memory = allocate(STREAMED_BYTES).view(torch.float32).fill_(1)
        tall = memory.view(-1, 2048)
        streamed = partial(backend.linear(Matrix(tall, torch.zeros(len(tall)))), tall[:1])
        self.reads.append(max(_best_rate(STREAMED_BYTES, read) for read in (memory.sum, streamed)))
        self.bytes_read = max(self.reads)

        x, weight, ones = torch.randn(384, 2048), torch.randn(4096, 2048), torch.ones(4096)
        half, whole = Matrix(weight.bfloat16(), ones), Matrix(weight.to(torch.int8), ones, ones)
        nibbles = torch.randint(256, (4096, 1024), dtype=torch.uint8)
        grouped = Matrix(nibbles, ones, torch.ones(4096, 64).half())
        products = {
            "bfloat16": [partial(backend.linear(half), x)],
            "int8": [
                partial(backend.linear(whole), x),
                partial(torch._int_mm, x.to(torch.int8), whole.weight.T),
            ],
            "int4": [partial(backend.linear(grouped), x)],
        }
        if torch.ops.mkldnn._is_mkldnn_bf16_supported():
            products["bfloat16"].append(partial(onednn_product(half), x.bfloat16()))
        for name, ways in products.items():
            rates = [_best_rate(2 * len(x) * weight.numel(), way) for way in ways]
            self.operations[name] = max(self.operations[name], *rates)
        # int4 could use int8's instructions, so its bound is the higher of the two rates.
        self.operations["int4"] = max(self.operations["int4"], self.operations["int8"])

    def describe(self) -> str:
        speeds = ", ".join(f"{r / 1e9:.0f} GOP/s in {name}" for name, r in self.operations.items())
        return f"Bounds from reads of {self.bytes_read / 1e9:.1f} GB/s, {speeds}."

    def rate(self, workload: Workload, precision: str) -> float:
        """Return the bound on a workload's new tokens a second, counting only matrix products.

        Prefill runs at the full arithmetic rate. Each decode step reads the weights once, or is
        bound by arithmetic if that is slower.
        """
        config = self.config
        operations = self.operations[precision]
        layers = config.layers * (4 * config.width**2 + 2 * config.width * config.inner)
        weights = layers + config.vocab_size * config.width
        read = weights * WEIGHT_BYTES[precision] / self.bytes_read
        prompts = workload.common + sum(prompt for prompt, _ in workload.lengths)
        seconds = max(read, 2 * layers * prompts / operations)
        for step in range(1, max(new for _, new in workload.lengths)):
            rows = workload.beams * sum(new > step for _, new in workload.lengths)
            seconds += max(read, 2 * weights * rows / operations)
        return workload.new_tokens / seconds
