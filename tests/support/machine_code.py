"""Counts compiled GPU kernels' registers and instructions, with Triton's own disassembler."""

import re
import subprocess
import tempfile
from itertools import islice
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
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([^\s;]+)(.*?);")
INSTRUCTION_BYTES = 16


def inner_loops(assembly):
    """Return the opcodes of each innermost loop, given consecutive lines of a disassembly."""
    places, operations, loops = {}, [], []
    for address, opcode, operands in INSTRUCTION.findall(assembly):
        places[int(address, 16)] = len(operations)
        operations.append(f"{opcode}.")
        target = opcode.startswith("BRA") and re.search(r"0x[0-9a-f]+", operands)
        if target and int(target[0], 16) in places:
            loops.append((places[int(target[0], 16)], len(operations)))
    return [
        operations[start:end]
        for start, end in loops
        if not any(start <= other and stop < end for other, stop in loops)
    ]


def needs(kernels, architecture):
    """Yield each kernel's registers, spilled bytes, and each count's maximum over its inner loops.

    The disassembler is slow to start, so it reads all the kernels' code as one file.
    """
    codes = [_code(kernel.asm["cubin"], kernel.name) for kernel in kernels]
    machine = f"--binary=SM{architecture}{'a' if architecture >= 90 else ''}"
    lines = [
        line
        for line in _run("nvdisasm", machine, b"".join(codes)).splitlines()
        if INSTRUCTION.search(line)
    ]
    assert len(lines) * INSTRUCTION_BYTES == sum(map(len, codes))
    unread = iter(lines)
    for kernel, code in zip(kernels, codes, strict=True):
        usage = _run("cuobjdump", "-res-usage", kernel.asm["cubin"])
        registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        loops = inner_loops("\n".join(islice(unread, len(code) // INSTRUCTION_BYTES))) or [[]]
        yield {
            "registers": registers,
            "spilled": spilled,
            "loop": max(map(len, loops)),
            **{
                name: max(sum(opcode.startswith(starts) for opcode in loop) for loop in loops)
                for name, starts in COUNTED.items()
            },
        }


def _code(cubin, name):
    """Return a kernel's instructions, which are one section of its ELF file."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        formats = ["--input-target=elf64-little", "--output-target=binary"]
        command = ["objcopy", *formats, f"--only-section=.text.{name}", file.name]
        subprocess.run(command, check=True, capture_output=True)
        return Path(file.name).read_bytes()


def _run(program, flag, content):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(content)
        return subprocess.check_output([PROGRAMS / program, flag, file.name], text=True)
