"""Work that grows with a request is done once, and away from the engine."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serve_app.errors import RequestError
from serve_app.protocol.options import Options
from serve_app.protocol.rules import BadWords
from tests.support.digest import make_engine
from tests.support.engines import drain, load_engine

LETTERS = make_engine(2).processor.tokenizer


@given(st.lists(st.text("abc", min_size=1, max_size=4), min_size=1), st.text("abc", max_size=6))
def test_a_token_is_banned_exactly_when_it_would_complete_a_bad_word(words, text):
    banned = BadWords(words, LETTERS).banned_after(reversed(LETTERS.encode(text)))
    found = {"abc"[token] for tokens in banned for token in tokens}
    assert found == {letter for letter in "abc" if (text + letter).endswith(tuple(words))}


@pytest.fixture
def engine(offline_folder):
    engine = load_engine(offline_folder, kv_cache_tokens=8192)
    tokenizer, engine.read = engine.processor.tokenizer, []
    encode = tokenizer.encode
    tokenizer.encode = lambda text: engine.read.append(len(text)) or encode(text)
    return engine


def test_a_calls_bad_words_are_tokenised_once_and_not_by_the_engine(engine):
    words = [f"{n:03} " * 64 for n in range(256)]
    make = engine.processor.maker(Options(bad_words=words, max_tokens=2))
    requests = [replace(make([n]), group_id="one") for n in range(256)]
    assert len(engine.read) == 2 * 256
    assert len({request.options.seed for request in requests}) == 256
    for request in requests:
        engine.add(request)
    assert len(drain(engine)) == 256 and len(engine.read) == 2 * 256


@pytest.mark.parametrize("unit", ["word ", "x", "😀"])
def test_a_prompt_far_too_long_is_refused_from_its_start(engine, unit):
    with pytest.raises(RequestError, match="far past the limit of 2048 tokens"):
        engine.processor.request(unit * (4_000_000 // len(unit.encode())), Options())
    assert sum(engine.read) < 20_000


@pytest.mark.slow
def test_a_long_text_of_few_tokens_is_taken(tiny_folder):
    processor = load_engine(tiny_folder).processor
    assert len(processor.request("-" * 64 * 2000, Options()).prompt) == 2000
