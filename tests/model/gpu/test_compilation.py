import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

# The most shared memory one program may have on a T4, an A10G, an L4 and an H100. The second
# limit is lower than an A100's, and they all run the same code.
LIMITS = {
    "75-float16": 64 * 1024,
    "80-float16": 99 * 1024,
    "89-float16": 99 * 1024,
    "90-float16": 227 * 1024,
    "90-bfloat16": 227 * 1024,
}
OLDEST_TRITON = Path(sys.prefix, "oldest-triton")
EVERYWHERE = {
    "add_and_norm",
    "rotate_and_store",
    "decode",
    "merge_and_activate",
    "prefill",
    "row_product",
    "tile_product",
    "restore_int4",
    "sample_tokens",
}


@pytest.fixture(scope="module", params=["installed", "oldest"])
def compiled(request):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if request.param == "oldest":
        if not OLDEST_TRITON.exists():
            pytest.skip("`make test` installs the oldest Triton beside the pinned one")
        env["PYTHONPATH"] = str(OLDEST_TRITON)
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), *LIMITS]
    report = json.loads(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout)
    assert request.param == "installed" or report["version"].startswith("3.6")
    return report


@pytest.mark.parametrize("target", LIMITS)
def test_kernels_compile_within_shared_memory(compiled, target):
    names, shared, sizes = zip(*compiled[target], strict=True)
    assert set(names) == EVERYWHERE
    assert max(shared) <= LIMITS[target]
    assert all(sizes)
