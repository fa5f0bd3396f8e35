import gc
import logging
import random
import secrets
import sys
from functools import lru_cache
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, settings

from benchmarks.gpu_check import GPU_TESTS
from serve_app.protocol.tokenizer import Tokenizer
from tests.support import card as simulated
from tests.support import models

ROOT = Path(__file__).parents[1]
KERNEL_TESTS = [ROOT / "tests/model/gpu" / name for name in ("test_kernels.py", "test_sampling.py")]
"""The files in which coverage sees every run of a Triton kernel, which is slow to trace."""
S3_KEYS = {"aws_access_key_id": "test", "aws_secret_access_key": "test", "region_name": "us-east-1"}

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--simulated-card", action="store_true", help="run the tests marked gpu on a simulated GPU"
    )


def pytest_configure(config):
    if config.getoption("--simulated-card"):
        simulated.install()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from scanning the objects that the tests' imports make."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Keep the garbage collector from scanning a large library that a test or fixture imports.

    Closing an `LLM` collects garbage, which takes ten times as long with transformers to scan.
    """
    modules = len(sys.modules)
    try:
        return (yield)
    finally:
        if len(sys.modules) - modules > 100:
            gc.collect()
            gc.freeze()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.filterwarnings("error"), append=False)
            downloads = {"tiny_folder", "trained_folder"} & set(item.fixturenames)
            if downloads or not any(item.path.is_relative_to(ROOT / path) for path in GPU_TESTS):
                raise pytest.UsageError(f"`make gpu-check` could not run {item.nodeid}")


def pytest_runtest_setup(item):
    simulated.card.traces_kernels = item.path in KERNEL_TESTS
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device; --simulated-card gives one")


@pytest.fixture(autouse=True)
def no_silent_fallback(request, caplog):
    """Fail a GPU test that logs a warning, the only sign that plain torch replaced a fast path."""
    yield
    marked = request.node.get_closest_marker
    if marked("gpu") and not marked("warns"):
        records = caplog.get_records("setup") + caplog.get_records("call")
        ours = [record for record in records if record.name.startswith("serve_app")]
        assert [one.getMessage() for one in ours if one.levelno >= logging.WARNING] == []


@pytest.fixture
def card():
    """The simulated GPU, for a test that changes or inspects it. It starts as an A100."""
    if not simulated.installed():
        pytest.skip("needs the simulated GPU")
    yield simulated.card
    simulated.card.become("A100")
    simulated.card.computes = True


@pytest.fixture(autouse=True)
def same_draws_every_run(monkeypatch):
    """Seed torch, and the generator that gives seeds to requests that have none."""
    torch.manual_seed(0)
    monkeypatch.setattr(secrets, "randbits", random.Random(0).getrandbits)


@pytest.fixture(scope="session", autouse=True)
def shared_tokenizers():
    """Parse each vocabulary once, since that is much of the time to load a tiny model."""
    with patch("serve_app.protocol.input_processor.Tokenizer", lru_cache(4)(Tokenizer)):
        yield


@pytest.fixture(scope="session")
def tiny_folder():
    return models.tiny_folder()


@pytest.fixture(scope="session")
def trained_folder():
    return models.trained_folder()


@pytest.fixture(scope="session")
def offline_folder():
    return models.offline_folder()


@pytest.fixture(scope="session")
def narrow_folder():
    return models.narrow_folder()


@pytest.fixture
def upload(monkeypatch):
    """A function that puts a file or a folder into moto's S3 on loopback, and returns its URL."""
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    for name, value in {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
    client = boto3.client("s3", endpoint_url=endpoint, **S3_KEYS)
    client.create_bucket(Bucket="models")

    def put(path, prefix):
        for file in filter(lambda one: one.is_file(), [path, *path.rglob("*")]):
            key = f"{prefix}/{file.relative_to(path)}" if path.is_dir() else prefix
            client.put_object(Bucket="models", Key=key, Body=file.read_bytes())
        return f"s3://models/{prefix}"

    yield put
    server.stop()
