"""Compiles the CPU kernels for this processor with the system's C compiler, and caches them."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serve_app.model.machine.cache_folder import cache_folder

SOURCES = Path(__file__).parent
_TIMEOUT_SECONDS = 600


class BuildError(Exception):
    """The kernels cannot be built or loaded here."""


def load_library(*options: str) -> ctypes.CDLL:
    """Load the kernels' shared library, and build it first if it is not in the cache.

    `options` are passed to the compiler, and may target another processor.
    """
    command = [*shlex.split(os.environ.get("CC") or "cc"), *flags(*options)]
    try:
        # The predefined macros identify the compiler's version and the instructions it may use.
        digest = hashlib.sha256(_run([*command, "-dM", "-E", "-x", "c", os.devnull]))
        digest.update(shlex.join(command).encode())
        for source in sorted(SOURCES.glob("*.[ch]")):
            digest.update(source.read_bytes())
        name = f"kernels-{digest.hexdigest()[:24]}.so"
        try:
            return _load_or_build(command, cache_folder() / name)
        except OSError:
            with tempfile.TemporaryDirectory() as folder:
                return _load_or_build(command, Path(folder) / name)
    except OSError as error:
        raise BuildError(str(error)) from None


def flags(*options: str) -> list[str]:
    if not any(option.startswith(("-march", "-mcpu")) for option in options):
        is_arm = platform.machine() in ("arm64", "aarch64")
        options = ("-mcpu=native" if is_arm else "-march=native", *options)
    # On every platform, the library shares the OpenMP threads that torch has already started.
    # Apple's compiler has no OpenMP library to link, but it does understand the directives.
    openmp = ["-Xclang", "-fopenmp"] if sys.platform == "darwin" else ["-fopenmp"]
    # On Arm, GCC would reorder a matmul tile's loop before it assigns registers, and spill half the
    # sums.
    tuning = ["-O2", "-ffp-contract=fast", "-fno-math-errno", "-fno-schedule-insns"]
    return [*tuning, "-fPIC", *openmp, *options]


def compile_objects(command: list[str], folder: Path) -> list[str]:
    """Compile the C files into `folder`, in parallel, and return the paths of the object files."""

    def compiled(source: Path) -> str:
        target = str(folder / f"{source.stem}.o")
        _run([*command, "-c", str(source), "-o", target])
        return target

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(compiled, sorted(SOURCES.glob("*.c"))))


def _load_or_build(command: list[str], library: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library))
    except OSError:
        library.parent.mkdir(parents=True, exist_ok=True)
    # Replicas may build at the same time, so the finished library is moved into place atomically.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        built = Path(folder) / library.name
        link = [*command, "-shared", *compile_objects(command, Path(folder)), "-lm"]
        if sys.platform == "darwin":
            link.append("-Wl,-undefined,dynamic_lookup")  # OpenMP's symbols come from torch.
        _run([*link, "-o", str(built)])
        with built.open("rb") as file:
            os.fsync(file.fileno())
        built.replace(library)
    return ctypes.CDLL(str(library))


def _run(command: list[str]) -> bytes:
    try:
        done = subprocess.run(command, capture_output=True, timeout=_TIMEOUT_SECONDS)
    except FileNotFoundError:
        raise BuildError(f"there is no C compiler named {command[0]}") from None
    except subprocess.TimeoutExpired:
        raise BuildError(f"{command[0]} did not finish") from None
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        cause = next((line for line in lines if "error" in line), f"exit status {done.returncode}")
        raise BuildError(f"{command[0]} failed: {cause}")
    return done.stdout
