"""Windows, bidirectional prompts and soft prompts against transformers, alone and in pairs."""

from itertools import combinations

import numpy as np
import pytest
import torch

from serve_app.errors import RequestError
from tests.support.engines import (
    ask,
    load_engine,
    random_ids,
    reference,
    reference_logits,
    run,
    run_together,
)

pytestmark = pytest.mark.slow

TABLE = np.random.default_rng(0).normal(size=(2, 19, 64)).astype(np.float32)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("soft") / "tasks.npy"
    np.save(path, TABLE)
    return path


def assert_logits(choice, expected):
    ours = np.concatenate([choice.prompt_logits, choice.logits[1:]])
    torch.testing.assert_close(torch.tensor(ours), expected[:-1], atol=2e-4, rtol=0)


def grid(length):
    return torch.arange(length)[:, None], torch.arange(length)[None]


@pytest.mark.parametrize("sinks", [0, 4])
def test_a_window_equals_a_banded_mask(tiny_folder, sinks):
    engine = load_engine(
        tiny_folder, attention_window=21, attention_sinks=sinks, max_step_tokens=24
    )
    ids = random_ids(70)
    (choice,) = run(engine, ids, max_tokens=40, return_logits=True, seed=0)
    query, key = grid(110)
    band = (key <= query) & ((key > query - 21) | (key < sinks))
    assert_logits(choice, reference_logits(tiny_folder, ids + choice.token_ids, band))


def test_a_window_runs_past_the_context_in_constant_memory(cramped):
    ids = random_ids(2030)
    (choice,) = run(cramped, ids, max_tokens=60, attention_window=64, ignore_eos=True, logprobs=0)
    assert len(choice.token_ids) == 60 and np.isfinite([s.logprob for s in choice.scores]).all()
    with pytest.raises(RequestError, match="the limit is 32768"):
        ask(cramped, ids, max_tokens=31_000, attention_window=64)


@pytest.mark.parametrize("n", [1, 2])
def test_a_bidirectional_prompt_is_neither_chunked_nor_taken_from_the_cache(
    cramped, tiny_folder, n
):
    ids = random_ids(49)
    run(cramped, ids, max_tokens=1)
    run(cramped, [*ids, 5], max_tokens=1, prefix_lm=True)
    query, key = grid(55)
    mask = (key <= query) | (key < 49)
    expected = None
    for choice in run(cramped, ids, max_tokens=6, prefix_lm=True, return_logits=True, seed=0, n=n):
        expected = reference_logits(tiny_folder, ids + choice.token_ids, mask)
        assert_logits(choice, expected)
    (causal,) = run(cramped, ids, max_tokens=1, logprobs=0, temperature=0)
    best = reference_logits(tiny_folder, ids)[-1].log_softmax(0).max()
    assert causal.scores[0].logprob == pytest.approx(best.item(), abs=1e-4)
    assert abs(expected[48].log_softmax(0).max() - best) > 1e-3


def test_soft_prompts_mix_in_a_batch_and_never_share_a_prefix(tiny_folder, table):
    engine = load_engine(tiny_folder, soft_prompts=table, max_step_tokens=16)
    model, ids = reference(tiny_folder), random_ids(40)
    lookalike = [0] * 19 + ids
    cases = [(ids, 0), (ids, "tasks-1"), (lookalike, None)] * 2
    requests = [ask(engine, p, soft_prompt=s, max_tokens=4, logprobs=0, seed=0) for p, s in cases]
    found = run_together(engine, requests)
    for task, (prompt, _), (choice,) in zip([0, 1, None] * 2, cases, found, strict=True):
        embeddings = model.transformer.wte(torch.tensor(prompt + choice.token_ids))
        if task is not None:
            embeddings = torch.cat([torch.tensor(TABLE[task]), embeddings])
        logprobs = model(inputs_embeds=embeddings[None]).logits[0, -5:-1].log_softmax(1)
        wanted = logprobs[range(4), choice.token_ids].tolist()
        assert [score.logprob for score in choice.scores] == pytest.approx(wanted, abs=1e-4)
    assert all(own[0].cached_tokens for own in found[3:])
    with pytest.raises(RequestError, match=r"loaded: 0 \(tasks-0\), 1 \(tasks-1\)"):
        ask(engine, ids, soft_prompt=str(table))


FEATURES = [
    {"num_beams": 3},
    {"n": 2},
    {"best_of": 3},
    {"soft_prompt": 1},
    {"attention_window": 16},
    {"prefix_lm": True},
    {"stream": True, "stream_interval": 3},
    {"score_from": 1, "logprobs": 2},
    {"return_logits": True},
    {"repetition_penalty": 1.3, "bad_words": ["the"], "min_tokens": 4, "stop": "ed"},
    {"min_p": 0.01, "typical_p": 0.9, "top_k": 50},
]


def test_every_pair_of_features_is_unchanged_by_a_crowded_engine(tiny_folder, table):
    crowded = load_engine(tiny_folder, soft_prompts=table, kv_cache_tokens=256, max_step_tokens=32)
    roomy = load_engine(tiny_folder, soft_prompts=table, speculate=0)
    requests, refused = [], 0
    for seed, (one, other) in enumerate(combinations(FEATURES, 2)):
        try:
            prompt = random_ids(26 + seed % 9, seed % 2)
            requests.append(ask(roomy, prompt, max_tokens=10, seed=seed, **one, **other))
        except RequestError:
            refused += 1
    assert refused == 4
    for request, found in zip(requests, run_together(crowded, requests), strict=True):
        (alone,) = run_together(roomy, [request])
        assert [(c.token_ids, c.text) for c in found] == [(c.token_ids, c.text) for c in alone]
        for ours, theirs in zip(found, alone, strict=True):
            assert numbers(ours) == pytest.approx(numbers(theirs), abs=2e-4)
    assert crowded.stats().preemptions > 0


def numbers(choice):
    scores = [score.logprob for score in (choice.prompt_scores or []) + choice.scores]
    logits = [] if choice.logits is None else [*choice.prompt_logits[:, 0], *choice.logits[:, 0]]
    return [choice.beam_score or 0, *scores, *logits]
