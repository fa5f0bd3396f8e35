"""Time each kernel at GPT-J-6B's shapes, as a share of the GPU's measured limits.

    python -m benchmarks.gpu_kernels

A launch's bound is the longer of two times: its bytes at the GPU's measured bandwidth, and its
arithmetic at cuBLAS's measured rate. The kernels take the tiles of `gptj tune`, if it has been run.
"""

import argparse
from functools import partial
from statistics import median

import numpy as np
import torch

from benchmarks.harness.gpu_run import add_tiny_flag, failing_on_fallbacks
from benchmarks.harness.random_gptj import model_info
from serve_app.errors import GptjError
from serve_app.model.config import BLOCK_SIZE
from serve_app.model.dummy_batches import Span
from serve_app.model.gpu import checked_backend
from serve_app.model.gpu.backends import plain_backend
from serve_app.model.gpu.device import Gpu
from serve_app.model.gpu.random_inputs import MatrixShape, Noise, matrix_shapes, random_matrices
from serve_app.model.gpu.tuner.timing import copies_to_rotate, timer
from serve_app.model.gpu.tuner.workloads import AttentionStep, attention_workloads
from serve_app.model.gpu.tuning import FIRST_WITH_FP8
from serve_app.model.kv import block_bytes
from serve_app.model.weights import Matrix, Norm

PRODUCT_ROWS = (1, 8, 32, 64, 128, 256, 1024, 2048)
POINTWISE_ROWS = (1, 1024)
ROUNDS = 3
BYTES_A_PROCESSOR = 2**23
"""The bandwidth test's buffer size for each SM. On any GPU the total far exceeds the L2 cache."""


def seconds(launches, **how):
    measure = timer(launches, **how)
    return median(measure() for _ in range(ROUNDS))


class Meter:
    """Measures the GPU's bandwidth and arithmetic rate, and reports launches against them."""

    def __init__(self, tiny):
        self.gpu, self._tiny, self._backends = Gpu(), tiny, {}
        self.noise = Noise(self.gpu.device)
        memory = self.noise(BYTES_A_PROCESSOR * self.gpu.processors // 4)
        copy = partial(torch.empty_like(memory).copy_, memory)
        self.bandwidth = memory.nbytes / min(seconds([memory.sum]), seconds([copy]) / 2)
        print(f"The {self.gpu.name} moves {self.bandwidth / 1e9:,.0f} GB/s", flush=True)
        self.schemes = ["none", *["fp8"] * (self.gpu.capability >= FIRST_WITH_FP8), "int8", "int4"]
        self.rates = {scheme: self._arithmetic(scheme) for scheme in self.schemes[:-2]}

    def backend(self, quantize="none", kv_dtype="auto"):
        """Return the back end that a server would choose, after the same checks as at its start."""
        if (key := (quantize, kv_dtype)) not in self._backends:
            given = {
                "device": "cuda",
                "dtype": "float16",
                "quantize": quantize,
                "kv_dtype": kv_dtype,
            }
            info = model_info(self._tiny, **given)
            plain = plain_backend(self.gpu, info.config, torch.float16, info.settings)
            self._backends[key] = checked_backend(self.gpu, plain, info.settings)
            if self._backends[key] is plain:
                raise GptjError("no kernel works on this GPU")
        return self._backends[key]

    def product(self, shape):
        """Return a random matrix's bytes, and a function from a row count to its launches."""
        backend = self.backend(shape.scheme, "int8" if shape.scheme == "fp8" else "auto")
        if shape.scheme == "none":
            weight = self.noise(shape.outputs, shape.inputs).mul_(shape.inputs**-0.5).half()
            matrix = Matrix(weight, self.noise(shape.outputs))
        else:
            matrix = random_matrices(shape, self.noise)[0]
        size = matrix.weight.nbytes + (0 if matrix.scale is None else matrix.scale.nbytes)
        linears = [
            backend.linear(matrix.map(torch.clone), exact_output=shape.is_head)
            for _ in range(copies_to_rotate(self.gpu, size))
        ]

        def launches(rows):
            x = backend.as_input(self.noise(rows, shape.inputs).half())
            return [partial(linear, x) for linear in linears]

        return size, launches

    def report(self, name, spent, moved, operations=0, scheme="none", more=""):
        rate = self.rates.get(scheme, self.rates["none"])
        bound, limit = max((moved / self.bandwidth, "bandwidth"), (operations / rate, "arithmetic"))
        print(f"{name}: {spent * 1e6:,.1f} us, {bound / spent:.0%} of {limit}{more}", flush=True)

    def _arithmetic(self, scheme):
        side = 2 * self.backend().config.width
        _, launches = self.product(MatrixShape(scheme, side, side))
        rate = 2 * side**3 / seconds(launches(side))
        print(f"cuBLAS reaches {rate / 1e12:,.1f} TFLOP/s in {_named(scheme)}", flush=True)
        return rate


def _named(scheme):
    return "float16" if scheme == "none" else scheme


def time_attention(meter, kernel, kv_dtype):
    backend = meter.backend(kv_dtype=kv_dtype)
    config, token_bytes = backend.config, block_bytes(backend, 1) // BLOCK_SIZE
    for name, spans in attention_workloads(kernel, meter.gpu.processors, config.context).items():
        step = AttentionStep(meter.gpu, backend, spans)
        plan = step.plan(backend)
        queries = backend.rotate_and_store(step.projected, step.caches[0], step.batch)
        launch = partial(backend.decode, queries, plan=plan)
        if kernel == "prefill":
            out = queries.new_empty(len(queries), config.width + config.inner)
            launch = partial(backend.prefill, queries, plan=plan, out=out)
        spent = seconds([partial(launch, own) for own in step.caches], graphed=kernel != "prefill")
        keys = sum(s.prefix + s.branches * (s.cached + s.new - s.prefix) for s in spans)
        moved = keys * token_bytes + 2 * len(queries) * config.width * queries.itemsize
        operations = 4 * config.width * int(np.sum(step.host.positions + 1))
        cache = "float16" if kv_dtype == "auto" else kv_dtype
        meter.report(f"{kernel} attention, {cache} cache, {name}", spent, moved, operations)


def time_products(meter):
    """Time a layer's two products together, in each precision and for each row count."""
    in_float16 = {}
    for scheme in meter.schemes:
        shapes = matrix_shapes(meter.backend(), scheme)[:2]
        sizes, launchers = zip(*map(meter.product, shapes), strict=True)
        for rows in PRODUCT_ROWS:
            spent = sum(seconds(launches(rows)) for launches in launchers)
            ratio = in_float16.setdefault(rows, spent) / spent
            meter.report(
                f"{_named(scheme)} products, {rows} rows",
                spent,
                moved=sum(sizes) + sum(2 * rows * (one.inputs + one.outputs) for one in shapes),
                operations=sum(2 * rows * one.inputs * one.outputs for one in shapes),
                scheme=scheme,
                more="" if scheme == "none" else f", {ratio:.2f} times float16's speed",
            )


def time_pointwise(meter, rows):
    """Time the per-token kernels. Their inputs stay in L2, as in a step, so they may pass 100%."""
    backend, noise = meter.backend(), meter.noise
    width, inner, vocabulary = backend.config.width, backend.inner, backend.config.vocab_size
    step = AttentionStep(meter.gpu, backend, [Span(0, 1)] * rows)
    plan, cache, target = step.plan(backend), step.caches[0], backend.new_input(rows, width + inner)
    rotate = partial(backend.rotate_and_store, step.projected, cache, step.batch)
    partials = backend.decode(rotate(), cache, plan)
    norm = (noise(rows, width), noise(rows, width).half(), Norm(noise(width), noise(width)))
    merge = partial(backend.merge_and_activate, step.projected, partials, plan, target)
    top_p = torch.tensor([[1, 0.1, -torch.inf, -torch.inf]] * rows, device=backend.device)
    keys = noise(rows, 2).view(torch.int32)
    sample = partial(backend.sample_tokens, noise(rows, vocabulary), top_p, keys)
    for name, launch, row_bytes in [
        ("add_and_norm", partial(backend.add_and_norm, *norm), 12 * width),
        ("rotate_and_store", rotate, 14 * width),
        ("merge_and_activate", merge, 6 * width + 4 * inner),
        ("sample_tokens", sample, 4 * vocabulary),
    ]:
        meter.report(f"{name}, {rows} rows", seconds([launch]), rows * row_bytes)


@torch.inference_mode()
def run(tiny):
    meter = Meter(tiny)
    for kernel in ("decode", "shared", "prefill"):
        for kv_dtype in ("auto", "int8"):
            time_attention(meter, kernel, kv_dtype)
    time_products(meter)
    for rows in POINTWISE_ROWS:
        time_pointwise(meter, rows)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_tiny_flag(parser)
    options = parser.parse_args(arguments)
    with failing_on_fallbacks("cuda"):
        run(options.tiny)


if __name__ == "__main__":
    main()
