"""The kernels as other machines build them: for Arm under QEMU, for x86 under Bochs, for macOS."""

import platform
import subprocess
from functools import cache

import pytest

from serve_app.model.cpu import compiler
from tests.support.other_builds.one_layer import (
    CACHES,
    INT16_CACHE,
    PRECISIONS,
    check_attention,
    check_products,
)
from tests.support.other_builds.programs import (
    ARM_GCC,
    as_process,
    build,
    need,
    under_bochs,
    under_qemu,
)

pytestmark = pytest.mark.slow

NEON = "NEON dot product"
# The instructions expected for bfloat16 and for integers, then the builder's arguments.
ARM = {
    "Raspberry Pi 4": ("vector", "vector", ARM_GCC, "-march=armv8-a"),
    "Graviton 2": ("vector", NEON, ARM_GCC, "-march=armv8.2-a+dotprod"),
    "Graviton 3": (NEON, NEON, ARM_GCC, "-march=armv8.6-a"),
    "Apple M1": ("vector", NEON, "clang", "-mcpu=apple-m1"),
    "Apple M2": (NEON, NEON, "clang", "-mcpu=apple-m1+bf16"),
}
X86 = {
    "Skylake": ("vector", "vector", "corei7_skylake_x", "gcc", "-march=skylake-avx512"),
    "Ice Lake": ("vector", "VNNI", "corei7_icelake_u", "gcc", "-march=icelake-client"),
    "laptop with VNNI": ("vector", "VNNI", "arrow_lake", "gcc", "-march=alderlake"),
    "AMX": ("AMX", "AMX", "sapphire_rapids", "gcc", "-march=sapphirerapids"),
    "AMX with Clang": ("AMX", "AMX", "sapphire_rapids", "clang", "-march=sapphirerapids"),
    "AMX refused": (
        *("AVX512-BF16", "VNNI", "sapphire_rapids", "gcc"),
        *("-march=sapphirerapids", "-DWITHOUT_AMX"),
    ),
}


# Each compiler's first build for an architecture runs every case. Later processors add only dot
# products of 16-bit and 8-bit values, so their builds run the cases that use those instructions.
# The laptop adds VNNI to the build for AVX2, which the other files here run with no emulator.
INTEGERS = [name for name in PRECISIONS if name.startswith("int")]
CASES = {
    "Raspberry Pi 4": (PRECISIONS, [*CACHES]),
    "Graviton 2": (INTEGERS, []),
    "Graviton 3": (["bfloat16", *INTEGERS], ["bfloat16"]),
    "Apple M1": (PRECISIONS, [*CACHES]),
    "Apple M2": (["bfloat16", *INTEGERS], ["bfloat16"]),
    "Skylake": (PRECISIONS, [*CACHES]),
    "Ice Lake": (INTEGERS, []),
    "laptop with VNNI": (INTEGERS, []),
    "AMX": (["bfloat16", *INTEGERS], ["bfloat16"]),
    "AMX with Clang": (PRECISIONS, [*CACHES]),
    "AMX refused": (["bfloat16", *INTEGERS], ["bfloat16"]),
}
"""Maps each build to the precisions of its products and the types of KV cache that it runs."""


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    """A function that builds the kernels for a processor, once, and returns a way to run them."""

    @cache
    def built_for(processor):
        if processor in X86 and platform.machine() != "x86_64":
            pytest.skip("needs a compiler for x86")
        builder = under_qemu if processor in ARM else under_bochs
        return builder(tmp_path_factory.mktemp("emulated"), *(ARM | X86)[processor][2:])

    return built_for


@pytest.mark.parametrize(
    ("processor", "precision"), [(one, name) for one in ARM | X86 for name in CASES[one][0]]
)
def test_a_layer_matches_plain_torch_and_has_the_same_bits_in_any_step(
    emulated, processor, precision
):
    for_bfloat16, for_integers, *_ = (ARM | X86)[processor]
    instructions = {"bfloat16": for_bfloat16} | dict.fromkeys(INTEGERS, for_integers)
    used = check_products(emulated(processor), PRECISIONS[precision])
    assert used == instructions.get(precision, "vector")


@pytest.mark.parametrize(
    ("processor", "kv_dtype"), [(one, name) for one in ARM | X86 for name in CASES[one][1]]
)
def test_beams_and_windows_match_plain_torch_and_have_the_same_bits_alone(
    emulated, processor, kv_dtype
):
    check_attention(emulated(processor), CACHES[kv_dtype])


# The builds for Arm and for AMX have no attention in int16.
@pytest.mark.parametrize("processor", ["Skylake", "Ice Lake", "laptop with VNNI", "AMX refused"])
def test_a_cache_in_int16_matches_plain_torch_and_has_the_same_bits_in_any_step(
    emulated, processor
):
    check_products(emulated(processor), INT16_CACHE)
    check_attention(emulated(processor), INT16_CACHE)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
def test_amds_avx512_kernels_which_unpack_in_every_tile_have_the_same_bits_in_any_step(tmp_path):
    # The kernels recognise AMD by SSE4a, and use none of its instructions.
    options = ("-march=sapphirerapids", "-DWITHOUT_AMX", "-msse4a")
    run = under_bochs(tmp_path, "sapphire_rapids", "gcc", *options)
    for name, instruction in [("bfloat16", "AVX512-BF16"), ("int4", "VNNI")]:
        # Steps of 1, 7, 9, 36 and 37 rows, on both sides of each choice of tile.
        assert check_products(run, PRECISIONS[name], (1, 8, 17, 53)) == instruction


def test_the_flags_for_apples_clang_give_kernels_that_start_threads(tmp_path, monkeypatch):
    """Clang has the same front end on Linux, where these flags name no OpenMP library either."""
    need("clang", "nm")
    monkeypatch.setattr(compiler.sys, "platform", "darwin")
    command = ["clang", *compiler.flags()]
    monkeypatch.undo()
    program = build(tmp_path, command, "-l:libomp.so.5", "-lm")
    assert "__kmpc_fork_call" in subprocess.check_output(["nm", tmp_path / "team.o"], text=True)
    for precision in PRECISIONS.values():
        check_products(as_process(program), precision)


def disassembled(folder, name, cc, *options):
    command = [cc, *compiler.flags(*options), "-c", compiler.SOURCES / f"{name}.c"]
    subprocess.run([*command, "-o", folder / "kernel.o"], check=True)
    return subprocess.check_output(["objdump", "-d", folder / "kernel.o"], text=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
def test_a_processor_with_amx_gets_its_instructions(tmp_path):
    need("gcc", "objdump")
    for name, wanted in [
        ("matmul_amx", {"tdpbsud", "tdpbf16ps"}),
        ("attention_pairs", {"tdpbf16ps"}),
    ]:
        assert wanted <= set(disassembled(tmp_path, name, "gcc", "-march=sapphirerapids").split())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize("cc", ["gcc", "clang"])
def test_a_laptop_with_vnni_gets_it_in_the_form_that_needs_no_avx512(tmp_path, cc):
    need(cc, "objdump")
    for name in ("matmul", "matmul_int4", "matmul_skinny"):
        listing = disassembled(tmp_path, name, cc, "-march=alderlake")
        opcodes = {line.split("\t")[1][:2] for line in listing.splitlines() if "vpdpbusd" in line}
        assert opcodes == {"c4"}  # VEX's first byte. AVX-512's EVEX begins with 62.
