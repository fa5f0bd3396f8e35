import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import models

if not torch.cuda.is_available():
    # Triton reads this once, and transformers may be the first to import it.
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def tiny_folder():
    return models.tiny_folder()


@pytest.fixture(scope="session")
def trained_folder():
    return models.trained_folder()
