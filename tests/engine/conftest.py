import pytest

from tests.support.engines import load_engine, parsing_once


@pytest.fixture(autouse=True)
def quick_loading():
    with parsing_once():
        yield


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return load_engine(tiny_folder)


@pytest.fixture(scope="session")
def cramped(tiny_folder):
    """Small steps and few blocks, so that prompts are chunked and requests preempted."""
    return load_engine(tiny_folder, kv_cache_tokens=320, max_step_tokens=24)


@pytest.fixture(scope="session")
def trained(trained_folder):
    return load_engine(trained_folder)
