"""Counts a compiled GPU kernel's registers and instructions, with Triton's own disassembler."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

PROGRAMS = Path(triton.__file__).parent / "backends/nvidia/bin"
COUNTED = {
    "conversions": ("I2F.",),  # I2F has a low throughput, unlike I2FP.
    "short loads": tuple(f"LDG.E.{size}" for size in ("U8", "S8", "U16", "S16")),
    "wgmma": ("HGMMA",),
    "wgmma waits": ("WARPGROUP.DEPBAR",),
    "mma": ("HMMA",),
    "copies ahead": ("LDGSTS",),
    "blocking loads": ("LDG.",),
}
INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([^\s;]+)(.*?);")


def inner_loops(assembly):
    """Return the opcodes of each innermost loop."""
    labels, operations, loops = {}, [], []
    for line in assembly.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(operations)
        elif instruction := INSTRUCTION.search(line):
            operations.append(f"{instruction[1]}.")
            target = re.search(r"\.L_x_\d+", instruction[2])
            if instruction[1].startswith("BRA") and target and target[0] in labels:
                loops.append((labels[target[0]], len(operations)))
    return [
        operations[start:end]
        for start, end in loops
        if not any(start <= other and stop < end for other, stop in loops)
    ]


def needs(kernel):
    """Return a kernel's registers, spilled bytes, and each count's maximum over its inner loops."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage, assembly = (
            subprocess.check_output(
                [PROGRAMS / program, flag, file.name], text=True, stderr=subprocess.DEVNULL
            )
            for program, flag in [("cuobjdump", "-res-usage"), ("nvdisasm", "-c")]
        )
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    loops = inner_loops(assembly) or [[]]
    return {
        "registers": registers,
        "spilled": spilled,
        "loop": max(map(len, loops)),
        **{
            name: max(sum(operation.startswith(starts) for operation in loop) for loop in loops)
            for name, starts in COUNTED.items()
        },
    }
