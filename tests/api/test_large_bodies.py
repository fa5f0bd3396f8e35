"""A large body holds up no other, and costs no more than the part of it that is used."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from serve_app.protocol.tokenizer import Tokenizer
from tests.support.engines import STORY
from tests.support.http import PATIENCE, serving


def test_a_generation_passes_large_calls_to_tokenize(api, monkeypatch):
    encode, held, release = Tokenizer.encode, threading.Semaphore(0), threading.Event()

    def slowly(self, text):
        if text.startswith("slow"):
            held.release()
            release.wait(PATIENCE)
        return encode(self, text)

    monkeypatch.setattr(Tokenizer, "encode", slowly)
    with serving(api.engine_client) as server, ThreadPoolExecutor() as pool:
        large = [pool.submit(server.ask, "/tokenize", prompt="slow " * 15000) for _ in range(4)]
        try:
            assert held.acquire(timeout=PATIENCE) and held.acquire(timeout=PATIENCE)
            reply = server.ask("/api/v1/generate", prompt="word " * 14000, max_length=2)
            assert not any(call.done() for call in large)
        finally:
            release.set()
        assert reply["results"][0]["text"]
        assert [call.result()["count"] for call in large] == [15001] * 4


@pytest.mark.parametrize("text", [STORY * 300, "é😀" * 30000, " " * 100_000 + "a", "a" * 100_001])
def test_only_the_end_of_a_prompt_that_will_be_cut_is_tokenised(api, monkeypatch, text):
    tokenizer = api.engine_client.engine.processor.tokenizer
    expected, encode, read = tokenizer.encode(text)[-64:], Tokenizer.encode, []
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, part: read.append(len(part)) or encode(self, part)
    )
    fields = {"max_tokens": 2, "temperature": 0, "logprobs": 0}
    found = api.choice(text, truncate_prompt_tokens=64, **fields)
    assert sum(read) < len(text) / 10 or text.startswith("aa")
    assert found["logprobs"]["tokens"] == api.choice(expected, **fields)["logprobs"]["tokens"]
    assert api.engine_client.engine.processor.last_tokens(text, 64) == expected
