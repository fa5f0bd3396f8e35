import platform
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from serve_app.model.cpu import native
from serve_app.model.cpu.compiler import BuildError

PLAIN_AMX = ("-include", str(Path(__file__).with_name("plain_amx.h")))
AVX_VNNI = ("-march=haswell", "-mavxvnni")
# The kernels are also built with vectors of 8 and 4 lanes, and with AMX's tiles in plain C.
BUILDS = [
    pytest.param((), id="native"),
    pytest.param(("-march=haswell",), id="avx2", marks=pytest.mark.slow),
    pytest.param(AVX_VNNI, id="avx-vnni", marks=pytest.mark.slow),
    pytest.param(("-march=x86-64",), id="sse2", marks=pytest.mark.slow),
    pytest.param(PLAIN_AMX, id="amx", marks=pytest.mark.slow),
]


@pytest.fixture(scope="session", params=BUILDS)
def library(request):
    if not shutil.which("cc"):
        pytest.skip("no C compiler")
    capable = platform.machine() == "x86_64" and torch.cpu._is_avx2_supported()
    if request.param and not capable:
        pytest.skip("needs an x86 processor with AVX2")
    if request.param == AVX_VNNI and "avx_vnni" not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip("needs a processor with AVX-VNNI")
    if request.param == PLAIN_AMX:
        return request.getfixturevalue("plain_amx")
    return native.kernels(*request.param)


@pytest.fixture(scope="session")
def plain_amx():
    """The library with AMX's instructions in plain C.

    Clang builds it if it can, since GCC is several times slower to split its 16-lane vectors for a
    processor with fewer lanes.
    """
    with pytest.MonkeyPatch.context() as patch, suppress(BuildError):
        patch.setenv("CC", "clang")
        return native.kernels(*PLAIN_AMX)
    return native.kernels(*PLAIN_AMX)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
