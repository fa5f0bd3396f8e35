import pytest

from serve_app.loading import build_engine, prepare
from serve_app.settings.engine import EngineSettings
from tests.support import engines
from tests.support.http import LocalEngineClient, serving


@pytest.fixture(scope="session")
def server(tiny_folder):
    settings = EngineSettings(
        model=str(tiny_folder), device="cpu", dtype="float32", kv_cache_tokens=4096
    )
    engine_client = LocalEngineClient(build_engine(*prepare(settings)))
    with serving(engine_client) as api:
        yield api
    engine_client.thread.close()


@pytest.fixture(scope="session")
def tokenizer(tiny_folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny_folder)


@pytest.fixture(scope="session")
def greedy(tiny_folder, tokenizer):
    """Gives transformers' continuation of a text."""

    def text(prompt, count=6):
        ids = engines.reference_greedy(tiny_folder, tokenizer.encode(prompt), count)
        return tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    return text
