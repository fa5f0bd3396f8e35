from dataclasses import replace

import numpy as np
import pytest
import torch

from serve_app.loading import build_engine, prepare
from serve_app.protocol.model_info import StoredVector
from serve_app.settings.engine import EngineSettings
from tests.support import engines
from tests.support.http import ADDED_TOKEN, POISON, LocalEngineClient, serving


class Reference:
    """What transformers says."""

    def __init__(self, folder):
        from transformers import AutoTokenizer

        self._folder, self._tokenizer = folder, AutoTokenizer.from_pretrained(folder)
        self.model = engines.reference(folder)

    def ids(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False)

    def greedy(self, ids, count):
        return engines.reference_greedy(self._folder, ids, count)

    def text(self, prompt, count):
        ids = self.greedy(self.ids(prompt) if isinstance(prompt, str) else prompt, count)
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def distributions(self, ids, last=0):
        return self.model(torch.tensor([ids]), logits_to_keep=last).logits[0].log_softmax(-1)

    def masked_distribution(self, ids, visible):
        return engines.reference_logits(self._folder, ids, visible)[-1].log_softmax(-1)

    def logprobs(self, ids, last=0):
        """Of every token but the first, or of the `last` few."""
        rows = self.distributions(ids[:-1], last)
        return rows[range(len(rows)), ids[-len(rows) :]].tolist()


def _serve(engine):
    engine_client = LocalEngineClient(engine)
    with serving(engine_client) as api:
        yield api
    engine_client.thread.close()


def _prepare(folder, **settings):
    defaults = {"dtype": "float32", "kv_cache_tokens": 6144, "max_batch_size": 8}
    return prepare(EngineSettings(model=str(folder), device="cpu", **defaults | settings))


@pytest.fixture(scope="session")
def soft_prompt():
    return np.random.default_rng(0).normal(size=(5, 64)).astype(np.float32)


@pytest.fixture(scope="session")
def joy():
    return np.random.default_rng(1).normal(size=64).astype(np.float32)


@pytest.fixture(scope="session")
def api(tiny_folder, soft_prompt, joy):
    """Random weights, a soft prompt, a vector, a fine-tune's token, and a token that gives NaN."""
    info, parts = _prepare(tiny_folder)
    embedding, *rest = parts
    embedding.weight[POISON] = float("nan")
    info = replace(
        info,
        soft_prompts={"pirate": soft_prompt},
        vectors={"joy": StoredVector(1, joy)},
        tokenizer_json=info.tokenizer_json.replace("<|extratoken_1|>", ADDED_TOKEN),
    )
    yield from _serve(build_engine(info, iter([embedding, *rest])))


@pytest.fixture(scope="session")
def lenient_api(api):
    with serving(api.engine_client, lenient=True) as server:
        yield server


@pytest.fixture(scope="session")
def trained_api(trained_folder):
    yield from _serve(build_engine(*_prepare(trained_folder)))


@pytest.fixture(scope="session")
def cramped_api(narrow_folder):
    """A token for each byte, a context of 256, and a KV cache that holds only one such context."""
    limits = {"kv_cache_tokens": 256, "max_step_tokens": 64}
    yield from _serve(build_engine(*_prepare(narrow_folder, **limits)))


@pytest.fixture
def float16_api(tiny_folder):
    yield from _serve(build_engine(*_prepare(tiny_folder, dtype="float16")))


@pytest.fixture(scope="session")
def reference(tiny_folder):
    return Reference(tiny_folder)


@pytest.fixture(scope="session")
def trained_reference(trained_folder):
    return Reference(trained_folder)
