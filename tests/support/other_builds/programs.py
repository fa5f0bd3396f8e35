"""Builds run_layer.c for a processor. Each builder returns a function from stdin to stdout."""

import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest

from serve_app.model.cpu import compiler

ARM_GCC = "aarch64-linux-gnu-gcc"
BARE_METAL = Path(__file__).with_name("bare_metal")
BOCHS_BLOCK_BYTES = 8 << 20
NO_LIBC = ["-fno-stack-protector", "-U_FORTIFY_SOURCE"]

INTRINSICS = """
#ifdef __AVX2__
#include <immintrin.h>
#endif
#ifdef __aarch64__
#include <arm_neon.h>
#endif
"""


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {' and '.join(missing)}")


def build(folder, command, *linking, prelude=""):
    """Build run_layer.c and the kernels into one program. Each source begins with `prelude`."""
    program, header = folder / "run_layer", folder / "prelude.h"
    command = [*command, f"-I{compiler.SOURCES}", f"-I{BARE_METAL}"]
    # Parsing the intrinsics again for each source would take a third of the build's time.
    header.write_text(INTRINSICS + prelude)
    subprocess.run([*command, "-x", "c-header", header, "-o", f"{header}.gch"], check=True)
    objects = compiler.compile_objects([*command, "-include", header], folder)
    main = Path(__file__).with_name("run_layer.c")
    subprocess.run([*command, main, *objects, *linking, "-o", program], check=True)
    return program


def as_process(*command):
    return lambda given: subprocess.check_output(command, input=given)


def under_qemu(folder, cc, *options):
    need(ARM_GCC, "qemu-aarch64", cc)
    command = [cc, *compiler.flags(*options)]
    if cc == "clang":  # Clang has no OpenMP library for Arm here, so one thread runs every task.
        command += ["--target=aarch64-linux-gnu", "-fno-openmp"]
    program = build(folder, command, "-static", "-lgomp", "-lm")
    return as_process("qemu-aarch64", "-cpu", "max", program)


def under_bochs(folder, processor, cc, *options):
    """Build for Bochs, which has the AVX-512 and AMX that QEMU lacks.

    The program runs with no operating system, because Linux refuses Bochs's AMX.
    """
    need("bochs", cc, "objcopy")
    known = subprocess.run(["bochs", "--help", "cpu"], capture_output=True, text=True)
    if processor not in known.stderr.split():
        pytest.skip("needs Bochs 3.0 or later")
    runtime = [BARE_METAL / "boot.S", BARE_METAL / "runtime.c"]
    subprocess.run([cc, "-O2", "-ffreestanding", *NO_LIBC, "-c", *runtime], cwd=folder, check=True)
    command = [cc, *compiler.flags(*options), "-fno-openmp", *NO_LIBC]
    linking = ["-nostdlib", "-static", "-Wl,--build-id=none", "-T", BARE_METAL / "layout.ld"]
    linking += [folder / "boot.o", folder / "runtime.o"]
    program = build(folder, command, *linking, prelude='#include "signed_tiles.h"')
    for section, name in [(".rom", "rom"), (".ram", "program")]:
        subprocess.run(["objcopy", "-Obinary", "-j", section, program, folder / name], check=True)
    (folder / "no-video").write_bytes(bytes(512))
    return partial(_boot, folder, processor)


def _boot(folder, processor, given):
    image = (folder / "program").read_bytes() + given
    assert len(image) < BOCHS_BLOCK_BYTES
    (folder / "ram").write_bytes(image)
    (folder / "output").unlink(missing_ok=True)
    done = subprocess.run(
        ["bochs", "-q", "-f", BARE_METAL / "bochsrc"],
        cwd=folder,
        env={**os.environ, "PROCESSOR": processor, "TERM": "vt100"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "shutdown requested" in done.stderr, done.stderr[-4000:]
    return (folder / "output").read_bytes()
