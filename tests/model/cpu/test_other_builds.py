"""The kernels as other machines build them: for Arm under QEMU, with Clang, and for real AMX."""

import platform
import shutil
import subprocess
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

from serve_app.engine.sampling.choosing import choose_plainly
from serve_app.engine.sampling.params import params_of
from serve_app.model.batch import to_device
from serve_app.model.config import ModelConfig
from serve_app.model.cpu import compiler, native
from serve_app.model.cpu.backend import CompiledBackend
from serve_app.model.cpu.products import CompiledProducts
from serve_app.model.dummy_batches import Span, dummy_batch
from serve_app.model.gptj import GPTJ
from serve_app.model.kv import allocate_kv
from serve_app.model.noise import noise_keys
from serve_app.model.plain.backend import Backend
from serve_app.protocol.options import Options
from tests.support.gpu import random_parts

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
CONFIG = ModelConfig(
    vocab_size=8, width=160, layers=1, heads=2, inner=928, rotary_dim=20, context=99, eos_token_id=0
)
TOKENS = 90
CROSS_COMPILER = "aarch64-linux-gnu-gcc"
ARMS = {
    "armv8-a": set(),  # As a Raspberry Pi 4.
    "armv8.2-a+dotprod": {"int8", "int4"},  # As Graviton 2 and Apple's M1.
    "armv8.6-a": {"int8", "int4", "bfloat16"},  # As Graviton 3 and Apple's M2.
}
PRECISIONS = {
    "float32": (torch.float32, "none", 2e-5),
    "bfloat16": (torch.bfloat16, "none", 2e-2),
    "float16": (torch.float16, "none", 4e-3),
    "int8": (torch.bfloat16, "int8", 3e-2),
    "int4": (torch.bfloat16, "int4", 3e-2),
    "int8 with two terms": (torch.float32, "int8", 2e-4),
    "int4 with two terms": (torch.float32, "int4", 2e-4),
}


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {' and '.join(missing)}")


def build(folder, command, *linking):
    program = folder / "run_layer"
    main = [f"-I{compiler.SOURCES}", Path(__file__).with_name("run_layer.c")]
    objects = compiler.compile_objects(command, folder)
    subprocess.run([*command, *main, *objects, *linking, "-lm", "-o", program], check=True)
    return program


@pytest.fixture(scope="module", params=ARMS)
def arm(request, tmp_path_factory):
    need(CROSS_COMPILER, "qemu-aarch64")
    command = [CROSS_COMPILER, *compiler.flags(f"-march={request.param}")]
    program = build(tmp_path_factory.mktemp("arm"), command, "-static")
    return ["qemu-aarch64", "-cpu", "max", program], ARMS[request.param]


def as_bytes(value):
    if isinstance(value, torch.Tensor):
        value = value.contiguous().view(torch.uint8).numpy()
    return b"" if value is None else bytes(value)


def run_layer(command, layer, dtype, hidden, ends):
    """The layer's result over steps that end at `ends`, and the name of its instruction."""
    backend = CompiledBackend(CONFIG, CPU, dtype, library=native.kernels())
    arrays = [layer.norm.weight, layer.norm.bias]
    for matrix in (layer.expand, layer.contract):
        linear = CompiledProducts(backend.library, dtype, False).place(matrix)
        scales = [getattr(linear, "scale", None), matrix.scale]
        arrays += [linear.fields, matrix.weight, linear.bias, *scales]
    logits, keys = 2 * torch.randn(8, 1001), noise_keys((0, row, 0) for row in range(8))
    params = params_of([Options(top_p=0.8), Options(temperature=0)] * 4)
    whole = dummy_batch([Span(0, TOKENS)], 0)
    sizes = [len(ends), allocate_kv(backend, 1, 7).nbytes, *logits.shape]
    arrays += [backend.rotary[:TOKENS], np.array(sizes)]
    for start, end in pairwise([0, *ends]):
        host = dummy_batch([Span(start, end - start)], 0)
        host = replace(host, slots=whole.slots[start:end], block_tables=whole.block_tables)
        arrays += [backend.plan(host, to_device(host, CPU)), host.positions, host.slots]
        arrays += [host.starts, host.lengths, host.bidirectional, host.windows, host.block_tables]
        arrays.append(hidden[start:end])
    arrays += [logits, params["shaping"].copy(), keys]
    given = b"".join(len(own).to_bytes(8, "little") + own for own in map(as_bytes, arrays))
    done = subprocess.run(command, input=given, capture_output=True, check=True)
    written = bytearray(done.stdout)
    tokens = torch.frombuffer(written, dtype=torch.int64, offset=hidden.nbytes)
    assert torch.equal(tokens, choose_plainly(logits, params, keys)[:, 0])
    result = torch.frombuffer(written, dtype=torch.float32, count=hidden.numel())
    return result.view_as(hidden), done.stderr.decode()


def check_layer(command, precision):
    dtype, scheme, limit = PRECISIONS[precision]
    _, layer, _ = random_parts(CONFIG, dtype, scheme=scheme, device="cpu")
    hidden = torch.randn(TOKENS, CONFIG.width)
    plain, host = Backend(CONFIG, CPU, dtype), dummy_batch([Span(0, TOKENS)], 0)
    batch = to_device(host, CPU)
    expected = GPTJ(plain, [layer]).transform(
        hidden.clone(), allocate_kv(plain, 1, 7), batch, plain.plan(host, batch)
    )
    found, instruction = run_layer(command, layer, dtype, hidden, [TOKENS])
    assert (found - expected).abs().max() < limit * (expected - hidden).abs().max()
    in_pieces, _ = run_layer(command, layer, dtype, hidden, [1, 3, 6, 10, 15, 21, 89, TOKENS])
    assert torch.equal(in_pieces, found)
    return instruction


@pytest.mark.parametrize("precision", PRECISIONS)
def test_arm_matches_plain_torch_and_has_the_same_bits_in_any_step(arm, precision):
    command, with_dots = arm
    expected = "NEON dot product" if precision.split()[0] in with_dots else "vector"
    assert check_layer(command, precision) == expected


def test_the_flags_for_apples_clang_give_kernels_that_start_threads(tmp_path, monkeypatch):
    """Clang's front end is the same on Linux. There, too, it is told of no OpenMP library."""
    need("clang", "nm")
    monkeypatch.setattr(compiler.sys, "platform", "darwin")
    command = ["clang", *compiler.flags()]
    monkeypatch.undo()
    program = build(tmp_path, command, "-l:libomp.so.5")
    assert "__kmpc_fork_call" in subprocess.check_output(["nm", tmp_path / "team.o"], text=True)
    for precision in PRECISIONS:
        check_layer([program], precision)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
def test_a_processor_with_amx_gets_its_instructions(tmp_path):
    need("gcc", "objdump")
    compiler.compile_objects(["gcc", *compiler.flags("-march=sapphirerapids")], tmp_path)
    for name, wanted in [
        ("matmul_amx", {"tdpbsud", "tdpbf16ps"}),
        ("attention_pairs", {"tdpbf16ps"}),
    ]:
        listing = subprocess.check_output(["objdump", "-d", tmp_path / f"{name}.o"], text=True)
        assert wanted <= set(listing.split())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize("cc", ["gcc", "clang"])
def test_a_laptop_with_vnni_gets_it_in_the_form_that_needs_no_avx512(tmp_path, cc):
    need(cc, "objdump")
    for name in ("matmul", "matmul_int4", "matmul_skinny"):
        command = [cc, *compiler.flags("-march=alderlake"), "-c", compiler.SOURCES / f"{name}.c"]
        subprocess.run([*command, "-o", tmp_path / "kernel.o"], check=True)
        listing = subprocess.check_output(["objdump", "-d", tmp_path / "kernel.o"], text=True)
        opcodes = {line.split("\t")[1][:2] for line in listing.splitlines() if "vpdpbusd" in line}
        assert opcodes == {"c4"}  # VEX's first byte. AVX-512's EVEX begins with 62.
