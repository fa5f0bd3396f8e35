import pytest
import torch

from serve_app.model.gpu.tuning import FIRST_WITH_FP8
from tests.support import card as simulated
from tests.support.engines import load_engine
from tests.support.gpu import shorten_start


@pytest.fixture
def fp8_card(request):
    if simulated.installed():
        request.getfixturevalue("card").become("H100")
    elif torch.cuda.get_device_capability() < FIRST_WITH_FP8:
        pytest.skip("needs a GPU with FP8")


@pytest.fixture(scope="session")
def engine(narrow_folder):
    """An engine on the GPU, in float32 so that its tokens can be compared with transformers'."""
    with pytest.MonkeyPatch.context() as patch:
        shorten_start(patch, buckets=(1, 2, 4, 8))
        engine = load_engine(narrow_folder, device="cuda", kv_cache_tokens=1024)
    assert engine.describe().endswith(
        "Triton kernels, CUDA graphs up to 8 tokens, sampling in one kernel"
    )
    return engine
