import platform
import shutil

import pytest
import torch

from serve_app.model.cpu import native

# The same source with 8 and 4 lanes and no dot instructions, as on laptops and ARM.
NARROWER = ["-march=haswell", "-march=x86-64"]


@pytest.fixture(scope="session", params=[None, *NARROWER], ids=["native", "avx2", "sse2"])
def library(request):
    if not shutil.which("cc"):
        pytest.skip("no C compiler")
    capable = platform.machine() == "x86_64" and torch.cpu._is_avx2_supported()
    if request.param and not capable:
        pytest.skip("needs an x86 processor with AVX2")
    return native.kernels(request.param) if request.param else native.kernels()
