"""Compiles the GPU kernels for GPT-J-6B with no GPU, and prints each kernel's resources.

    python -m tests.model.gpu.compile_kernels 90-float16

It is a script because Triton cannot compile in a process that also interprets.
"""

import argparse
import itertools
import json
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from serve_app.model.batch import to_device
from serve_app.model.config import GPTJ_6B
from serve_app.model.dummy_batches import Span, dummy_batch
from serve_app.model.gpu.candidates import candidates
from serve_app.model.gpu.fp8 import Fp8Backend
from serve_app.model.gpu.fused import FusedBackend
from serve_app.model.gpu.random_inputs import MatrixShape, Noise, random_matrices
from serve_app.model.gpu.taps import GraphTap
from serve_app.model.gpu.tuning import (
    FIRST_WITH_FP8,
    ROW_COUNTS,
    SLOTS,
    Tuning,
    has_tensor_cores,
    tuning_for,
)
from serve_app.model.kv import BeamOrigins, allocate_kv
from serve_app.model.weights import Norm
from tests.support.machine_code import needs

CPU = torch.device("cpu")
LABELS = ("QUERIES", "KEYS", "STAGES", "PARTS", "ROWS", "SPAN", "WORDS", "num_warps")
"""The arguments that tell a kernel's variants apart in the report."""


class AbsentCard:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def launch_attention(backend):
    """Launch a step whose beams share a prompt and one whose beams do not, each with a prefill."""
    for prefix in (32, 3):
        host = dummy_batch([Span(40, 1, branches=2, prefix=prefix, beams=True), Span(0, 20)], 4)
        batch = to_device(host, CPU)
        plan = backend.plan(host, batch, BeamOrigins(9, CPU).slots)._replace(views=[])
        fused = torch.empty(22, 3 * GPTJ_6B.width + GPTJ_6B.inner, dtype=backend.product_dtype)
        backend.attend_and_activate(fused, allocate_kv(backend, 1, 9)[0], batch, plan)


def launch_products(backend, counts):
    """Launch each quantised product. Any sizes that are multiples of 16 give GPT-J-6B's kernels."""
    for scheme in ("int8", "int4"):
        for matrix in random_matrices(MatrixShape(scheme, 64, 2048), Noise(CPU)):
            linear = backend.linear(matrix)
            for rows in counts:
                linear(torch.empty(rows, 2048))


def launch_defaults(capability, dtype):
    def backend_of(kind=FusedBackend, int8_cache=False, **given):
        given = {"tuning": tuning_for(capability, dtype, int8_cache)} | given
        return kind(GPTJ_6B, CPU, dtype, 4, int8_cache=int8_cache, processors=100, **given)

    backends = [backend_of(), backend_of(int8_cache=True), backend_of(tuning=Tuning())]
    if capability >= FIRST_WITH_FP8:
        backends += [backend_of(Fp8Backend, has_adapters=has) for has in (False, True)]
    hidden, norm = torch.zeros(1, GPTJ_6B.width), Norm(*torch.zeros(2, GPTJ_6B.width))
    backends[0].norm(hidden, norm)
    GraphTap(GPTJ_6B.width, 1, 1, CPU, most_vectors=1)(1, hidden, hidden.to(dtype))
    for backend in backends:
        backend.add_and_norm(hidden, hidden.to(backend.product_dtype), norm)
        launch_attention(backend)
    logits = torch.empty(1, GPTJ_6B.vocab_size)
    backends[0].sample_tokens(logits, torch.empty(1, 4), torch.empty(1, 2).int())
    launch_products(backends[0], ROW_COUNTS)


def launch_candidates(capability, dtype):
    for slot, int8_cache in itertools.product(SLOTS, (False, True)):
        defaults = tuning_for(capability, dtype, int8_cache)
        for tile in candidates(slot, defaults, has_tensor_cores(capability, dtype)):
            given = {"int8_cache": int8_cache, "tuning": defaults.with_tile(slot, tile)}
            backend = FusedBackend(GPTJ_6B, CPU, dtype, 4, processors=100, **given)
            if isinstance(slot, int):
                launch_products(backend, [slot])
            else:
                launch_attention(backend)


def compile_for(architecture, launch):
    compiled, run = {}, JITFunction.run

    def compile_only(self, *args, **kwargs):
        kernel = run(self, *args, **kwargs | {"warmup": True})
        given = dict(zip(self.arg_names, args, strict=False)) | kwargs
        label = {name: given[name] for name in LABELS if name in given}
        if "keys" in given:
            label["cache"] = str(given["keys"].dtype).removeprefix("torch.")
        compiled[kernel.hash] = kernel, label

    driver.set_active(AbsentCard(architecture))
    JITFunction.run = compile_only
    try:
        launch()
    finally:
        JITFunction.run = run
    return compiled.values()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="+", help="such as 90-float16, for an H100")
    parser.add_argument("--candidates", action="store_true", help="all that `gptj tune` tries")
    parser.add_argument("--no-counts", action="store_true", help="do not disassemble the kernels")
    options = parser.parse_args()
    for target in options.targets:
        architecture, dtype = target.split("-")
        launch = launch_candidates if options.candidates else launch_defaults
        launch = partial(launch, divmod(int(architecture), 10), getattr(torch, dtype))
        kernels, labels = zip(*compile_for(int(architecture), launch), strict=True)
        counts = [{}] * len(kernels) if options.no_counts else needs(kernels, int(architecture))
        for kernel, label, counted in zip(kernels, labels, counts, strict=True):
            row = {"target": target, "triton": triton.__version__, "name": kernel.name}
            row["shared"] = kernel.metadata.shared
            print(json.dumps(row | counted | label))
