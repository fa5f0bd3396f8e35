import os
import random
import secrets
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from benchmarks.gpu_check import GPU_TESTS
from tests.support import models

ROOT = Path(__file__).parents[1]

if not torch.cuda.is_available():
    # Triton reads this once, and transformers may be the first to import it.
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            downloads = {"tiny_folder", "trained_folder"} & set(item.fixturenames)
            if downloads or not any(item.path.is_relative_to(ROOT / path) for path in GPU_TESTS):
                raise pytest.UsageError(f"`make gpu-check` could not run {item.nodeid}")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def same_draws_every_run(monkeypatch):
    """For random tensors, and for the seeds that this process gives to requests without one."""
    torch.manual_seed(0)
    monkeypatch.setattr(secrets, "randbits", random.Random(0).getrandbits)


@pytest.fixture(scope="session")
def tiny_folder():
    return models.tiny_folder()


@pytest.fixture(scope="session")
def trained_folder():
    return models.trained_folder()


@pytest.fixture(scope="session")
def offline_folder():
    return models.offline_folder()
