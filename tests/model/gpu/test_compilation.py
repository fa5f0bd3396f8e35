import json
import os
import subprocess
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

import pytest

pytest.importorskip("triton")

from tests.support.machine_code import inner_loops

# The first test of each Triton waits for all its targets, which takes minutes with a cold cache.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

# The most shared memory one program may have on a T4, an A10G, an L4 and an H100. An A100 has
# more than an A10G, and is held to the same limit.
LIMITS = {
    "75-float16": 64 * 1024,
    "80-float16": 99 * 1024,
    "86-float16": 99 * 1024,
    "89-float16": 99 * 1024,
    "90-float16": 227 * 1024,
    "90-bfloat16": 227 * 1024,
}
TARGETS = {"installed": [*LIMITS], "oldest": [one for one in LIMITS if one != "86-float16"]}
OLDEST_TRITON = Path(sys.prefix, "oldest-triton")
EVERYWHERE = {
    "add_and_norm",
    "rotate_and_store",
    "decode",
    "merge_and_activate",
    "product",
    "restore",
    "sample_tokens",
    "tap",
}
ON_AN_H100 = pytest.mark.parametrize("target", ["90-float16", "90-bfloat16"])


@cache
def compile_targets(triton):
    """Compile for every target in one process, since importing torch and Triton takes seconds."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.model.gpu.compile_kernels", *TARGETS[triton]]
    if triton == "oldest":
        if not OLDEST_TRITON.exists():
            pytest.skip("`make test` installs the oldest Triton beside the pinned one")
        env["PYTHONPATH"] = str(OLDEST_TRITON)
        command.append("--no-counts")
    return subprocess.run(command, env=env, cwd=Path(__file__).parents[3], capture_output=True)


def compiled(target, triton):
    done = compile_targets(triton)
    assert done.returncode == 0, done.stderr.decode()
    kernels = [one for one in map(json.loads, done.stdout.splitlines()) if one["target"] == target]
    assert kernels[0]["triton"].startswith("3.6" if triton == "oldest" else version("triton"))
    return kernels


def named(target, *names):
    kernels = [kernel for kernel in compiled(target, "installed") if kernel["name"] in names]
    assert {kernel["name"] for kernel in kernels} == set(names)
    return kernels


@pytest.mark.parametrize(
    ("target", "triton"), [(target, triton) for triton in TARGETS for target in TARGETS[triton]]
)
def test_kernels_compile_within_shared_memory(target, triton):
    kernels = compiled(target, triton)
    prefill = set() if target == "75-float16" else {"prefill"}  # A T4 takes torch's attention.
    assert {kernel["name"] for kernel in kernels} == EVERYWHERE | prefill
    assert max(kernel["shared"] for kernel in kernels) <= LIMITS[target]


@pytest.mark.parametrize("target", LIMITS)
def test_no_kernel_spills_registers(target):
    assert [kernel for kernel in compiled(target, "installed") if kernel["spilled"]] == []


@ON_AN_H100
def test_prefills_matrix_instructions_do_not_wait_for_each_other(target):
    kernels = named(target, "prefill")
    assert len(kernels) == 2  # One for each type of cache.
    assert all(kernel["wgmma"] >= 18 and 1 <= kernel["wgmma waits"] <= 2 for kernel in kernels)


@ON_AN_H100
@pytest.mark.parametrize("slow", ["conversions", "short loads"])
def test_inner_loops_keep_off_the_slow_instructions(target, slow):
    assert [kernel for kernel in compiled(target, "installed") if kernel[slow] > 8] == []


@ON_AN_H100
def test_a_decode_steps_layers_leave_registers_for_three_programs(target):
    kernels = named(target, *EVERYWHERE - {"sample_tokens"})
    assert [kernel for kernel in kernels if kernel["registers"] > 168] == []


@pytest.mark.parametrize("target", [target for target in LIMITS if target != "75-float16"])
def test_attention_and_products_fetch_ahead_and_use_the_tensor_cores(target):
    kernels = named(target, "decode", "prefill", "product")
    tiled = [kernel for kernel in kernels if kernel.get("QUERIES", kernel.get("ROWS")) > 1]
    assert len(tiled) > 10
    assert all(kernel["copies ahead"] and kernel["mma"] + kernel["wgmma"] for kernel in tiled)
    assert not any(kernel["blocking loads"] for kernel in tiled if kernel["name"] != "product")


def test_the_counts_see_slow_instructions_in_inner_loops_only():
    assembly = """
        /*0000*/ I2F.S8 R0, R1 ;
        /*0010*/ @!P0 LDG.E.U16 R2, [R4] ;
        /*0020*/ @P1 BRA 0x10 ;
        /*0030*/ @P2 BRA 0x0 ;
    """
    assert inner_loops(assembly) == [["LDG.E.U16.", "BRA."]]
