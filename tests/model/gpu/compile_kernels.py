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
from serve_app.model.gpu.fused import FusedBackend
from serve_app.model.gpu.tuning import FIRST_WITH_FP8, tuning_for
from serve_app.model.kv import allocate_kv
from serve_app.model.samples import Span, sample_batch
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
    backend.norm(torch.zeros(1, config.width), Norm(*torch.zeros(2, config.width)))
    host = sample_batch([Span(5, 1), Span(0, 20)], 4)
    batch = to_device(host, cpu)
    fused = torch.empty(21, 3 * config.width + config.inner, dtype=dtype)
    for each in (backend, replace(backend, processors=0), replace(backend, int8_cache=True)):
        cache = allocate_kv(each, 1, 4)[0]
        each.mix(fused, cache, batch, each.plan(host, batch))
    backend.draw(torch.empty(1, config.vocab_size), torch.empty(1, 4), torch.empty(1, 2).int())
    outputs, inputs = config.width, config.width + config.inner
    bias, groups = torch.zeros(outputs), torch.empty(outputs, inputs // 32, dtype=torch.float16)
    int8 = Matrix(torch.empty(outputs, inputs, dtype=torch.int8), bias, bias)
    int4 = Matrix(torch.empty(outputs, inputs // 2, dtype=torch.uint8), bias, groups)
    for matrix in (int8, int4, replace(int4, offset=groups)):
        for rows in (1, 8):
            backend.linear(matrix)(torch.empty(rows, inputs))
    backend.restore(int4)
    if divmod(architecture, 10) >= FIRST_WITH_FP8:
        fp8 = Matrix(torch.zeros(16, inputs).to(torch.float8_e4m3fn), bias[:16], bias[:16])
        replace(backend, tuning=replace(tuning, fp8=True)).linear(fp8)(torch.empty(1, inputs))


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
