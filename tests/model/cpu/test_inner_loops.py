"""Checks each compiler's assembly for a full tile's loop. A spilt sum costs a quarter of the
speed.
"""

import platform
import re
import subprocess

import pytest

from serve_app.model.cpu import compiler
from tests.support.other_builds.programs import ARM_GCC, need

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86"),
]

MULTIPLY = re.compile(r"\b(vfmadd\d+ps|vpmaddwd|vpdpbusd|vdpbf16ps|fmla|sdot|bfdot)\s")
JUMP = re.compile(r"^\s+(?:j\w+|b\.?\w*|cbn?z)\s.*?(\.L\w+)$", re.MULTILINE)
PREFETCH = re.compile(r"\b(prefetch\w+|prfm)\s")
VECTOR_STORE = re.compile(r"\bvmov\w+\s+%[xyz]mm\d+, \S*\(|\bstu?[rp]\s+q\d")
MULTIPLIES_IN_A_FULL_TILE = 24


def inner_loops(assembly, function):
    """Yield the text of each loop that has no other jump inside it."""
    body = re.search(rf"^{function}\b.*?\.cfi_endproc", assembly, re.DOTALL | re.MULTILINE)[0]
    for label in re.finditer(r"^(\.L\w+):", body, re.MULTILINE):
        jump = JUMP.search(body, label.end())
        if jump and jump[1] == label[1]:
            yield body[label.end() : jump.end()]


@pytest.mark.parametrize(
    "command",
    [
        "gcc -march=haswell",
        "gcc-11 -march=haswell",  # That of Ubuntu 22.04, RHEL 9 and Amazon Linux 2023.
        "clang -march=haswell",
        "gcc -march=cooperlake",
        "clang -march=cooperlake",
        f"{ARM_GCC} -mcpu=neoverse-n1",
        f"{ARM_GCC} -mcpu=neoverse-v1",
        "clang --target=aarch64-linux-gnu -mcpu=apple-m1+bf16",
    ],
)
def test_a_full_tile_is_unrolled_and_keeps_its_sums_in_registers(command):
    cc, *options = command.split()
    need(cc, *([ARM_GCC] if "aarch64" in command else []))
    arguments = [cc, *compiler.flags(*options), "-S", "-o", "-", compiler.SOURCES / "matmul.c"]
    assembly = subprocess.check_output(arguments, text=True)
    for function in ("bfloat16_tile", "int8_tile"):
        loops = [loop for loop in inner_loops(assembly, function) if PREFETCH.search(loop)]
        tallest = max(len(MULTIPLY.findall(loop)) for loop in loops)
        assert tallest in (MULTIPLIES_IN_A_FULL_TILE, 2 * MULTIPLIES_IN_A_FULL_TILE), function
        assert not [loop for loop in loops if VECTOR_STORE.search(loop)], function
