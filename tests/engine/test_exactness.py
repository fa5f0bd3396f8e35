"""In float32, the engine says what transformers says."""

import shutil

import pytest
import torch

from tests.support.engines import (
    STORY,
    ask,
    choices,
    drain,
    load_engine,
    random_ids,
    reference_greedy,
    reference_logits,
    run,
    run_together,
)
from tests.support.models import random_gptj

CASES = [(STORY, 24), ("def fibonacci(n):", 40), (STORY[:150], 30), ("1, 2, 3, 1, 2, 3, 1,", 12)]


@pytest.fixture(scope="module")
def expected(trained, trained_folder):
    encode = trained.processor.tokenizer.encode
    return [reference_greedy(trained_folder, encode(text), count) for text, count in CASES]


def greedy_together(engine):
    requests = [ask(engine, text, max_tokens=count, temperature=0) for text, count in CASES]
    noise = ask(engine, "Noise beside them", max_tokens=40, seed=1, n=2, ignore_eos=True)
    return [own[0].token_ids for own in run_together(engine, [noise, *requests])[1:]]


@pytest.mark.slow
def test_alone_and_then_on_the_reused_prefix(trained_folder, expected):
    engine = load_engine(trained_folder, speculate=0)
    first, again = (run(engine, STORY, max_tokens=24, temperature=0)[0] for _ in range(2))
    assert first.token_ids == again.token_ids == expected[0]
    assert (first.cached_tokens, again.cached_tokens) == (0, 80)


def test_in_a_mixed_batch(trained, expected):
    assert greedy_together(trained) == expected


@pytest.mark.slow
def test_after_preemption_with_chunked_prompts(trained_folder, expected):
    engine = load_engine(trained_folder, kv_cache_tokens=160, max_step_tokens=16)
    assert greedy_together(engine) == expected
    assert engine.stats().preemptions > 0


def test_with_drafts_in_fewer_steps(trained, expected):
    before = trained.stats()
    assert run(trained, CASES[3][0], max_tokens=12, temperature=0)[0].token_ids == expected[3]
    after = trained.stats()
    assert after.accepted_tokens > before.accepted_tokens
    assert after.steps - before.steps < 12


def test_drafts_leave_seeded_samples_unchanged(trained, trained_folder):
    options = {"max_tokens": 30, "temperature": 0.6, "seed": 3, "n": 2, "frequency_penalty": 0.05}
    before = trained.stats()
    drafted = run(trained, "red, green, blue, red, green, blue, red,", **options)
    plain = run(
        load_engine(trained_folder, speculate=0), "red, green, blue, " * 2 + "red,", **options
    )
    assert [c.token_ids for c in drafted] == [c.token_ids for c in plain]
    after = trained.stats()
    accepted = after.accepted_tokens - before.accepted_tokens
    assert 0 < accepted < after.drafted_tokens - before.drafted_tokens


@pytest.mark.slow
def test_logits_with_the_head_shape_of_gptj_6b(tiny_folder, tmp_path):
    shape = {"vocab_size": 50400, "n_embd": 512, "n_layer": 2, "n_head": 2, "rotary_dim": 64}
    model = random_gptj(**shape, activation_function="gelu_new")
    model.save_pretrained(tmp_path)
    shutil.copy(tiny_folder / "tokenizer.json", tmp_path)
    ids = random_ids(45)
    engine = load_engine(tmp_path, max_step_tokens=20)
    (choice,) = run(engine, ids, max_tokens=5, return_logits=True, seed=0)
    with torch.no_grad():
        logits = model(torch.tensor([ids + choice.token_ids])).logits[0]
    torch.testing.assert_close(torch.tensor(choice.prompt_logits), logits[:45], atol=2e-4, rtol=0)
    torch.testing.assert_close(torch.tensor(choice.logits), logits[44:-1], atol=2e-4, rtol=0)


def test_scores_are_recomputed_over_a_cached_prefix(tiny, tiny_folder):
    ids = random_ids(300, seed=5)
    run(tiny, ids, max_tokens=1)
    (choice,) = run(tiny, ids, max_tokens=0, logprobs=3, score_from=1)
    logprobs = reference_logits(tiny_folder, ids).log_softmax(1)[:-1]
    wanted = logprobs[range(299), ids[1:]].tolist()
    assert [score.logprob for score in choice.prompt_scores] == pytest.approx(wanted, abs=1e-4)
    tops = [[token for token, _ in score.top] for score in choice.prompt_scores]
    assert tops == logprobs.topk(3).indices.tolist()


def test_a_short_request_overtakes_a_long_one(tiny):
    long = ask(tiny, "Long", max_tokens=60, ignore_eos=True)
    short = ask(tiny, "Short", max_tokens=3, ignore_eos=True)
    tiny.add(long)
    tiny.step()
    tiny.add(short)
    assert [event.request_id for event in drain(tiny)] == [short.id, long.id]


def test_a_stream_gets_a_token_in_every_step_of_a_long_prompt(tiny):
    stream = ask(tiny, "Hello", max_tokens=10, ignore_eos=True, stream=True)
    tiny.add(stream)
    tiny.step()
    tiny.add(ask(tiny, random_ids(1900, seed=9), max_tokens=1))
    for _ in range(4):
        assert choices(tiny.step(), stream)[0].token_ids
    drain(tiny)
