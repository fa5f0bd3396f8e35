"""Compiles what the back end launches for GPT-J-6B, with no GPU, and prints each kernel's needs.

A script, because Triton cannot compile in a process that also interprets.
"""

import json
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from serve_app.model.batch import to_device
from serve_app.model.config import GPTJ_6B
from serve_app.model.dummy_batches import Span, dummy_batch
from serve_app.model.gpu.fp8 import PRODUCT_DTYPE, Fp8Backend
from serve_app.model.gpu.fused import FusedBackend
from serve_app.model.gpu.tuning import FIRST_WITH_FP8, Tuning, tuning_for
from serve_app.model.kv import BeamOrigins, allocate_kv
from serve_app.model.weights import Matrix, Norm


class AbsentCard:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def launch_everything(architecture, dtype):
    cpu, config = torch.device("cpu"), GPTJ_6B
    tuning = tuning_for(divmod(architecture, 10), dtype)
    backend = FusedBackend(config, cpu, dtype, 4, processors=100, tuning=tuning)
    backends = [backend, replace(backend, int8_cache=True), replace(backend, tuning=Tuning())]
    if divmod(architecture, 10) >= FIRST_WITH_FP8:
        for has_adapters in (False, True):
            given = {"processors": 100, "tuning": tuning, "has_adapters": has_adapters}
            backends.append(Fp8Backend(config, cpu, dtype, 4, **given))
    hidden, norm = torch.zeros(1, config.width), Norm(*torch.zeros(2, config.width))
    backend.norm(hidden, norm)
    host = dummy_batch([Span(40, 1, branches=2, prefix=32, beams=True), Span(0, 20)], 4)
    batch, origins = to_device(host, cpu), BeamOrigins(8, cpu).slots
    for each in backends:
        products = PRODUCT_DTYPE if isinstance(each, Fp8Backend) else dtype
        each.add_and_norm(hidden, hidden.to(products), norm)
        fused = torch.empty(22, 3 * config.width + config.inner, dtype=products)
        each.attend_and_activate(
            fused, allocate_kv(each, 1, 8)[0], batch, each.plan(host, batch, origins)
        )
    backend.sample_tokens(
        torch.empty(1, config.vocab_size), torch.empty(1, 4), torch.empty(1, 2).int()
    )
    outputs, inputs = config.width, config.width + config.inner
    bias, groups = torch.zeros(outputs), torch.empty(outputs, inputs // 32, dtype=torch.float16)
    int8 = Matrix(torch.empty(outputs, inputs, dtype=torch.int8), bias, bias)
    int4 = Matrix(torch.empty(outputs, inputs // 2, dtype=torch.uint8), bias, groups)
    for matrix in (int8, int4, replace(int4, offset=groups)):
        for rows in (1, 8):
            backend.linear(matrix)(torch.empty(rows, inputs))
    backend.restore(int4)


def compile_for(architecture, dtype):
    compiled, run = [], JITFunction.run

    def compile_only(self, *args, **kwargs):
        compiled.append(run(self, *args, **kwargs | {"warmup": True}))

    driver.set_active(AbsentCard(architecture))
    JITFunction.run = compile_only
    try:
        launch_everything(architecture, dtype)
    finally:
        JITFunction.run = run
    return compiled


if __name__ == "__main__":
    report = {"version": triton.__version__}
    for target in sys.argv[1:]:
        architecture, dtype = target.split("-")
        kernels = compile_for(int(architecture), getattr(torch, dtype))
        report[target] = [(k.name, k.metadata.shared, len(k.asm["cubin"])) for k in kernels]
    print(json.dumps(report))
