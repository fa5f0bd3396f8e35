"""Requests that score, read or change a prompt share it up to any token, with its scores."""

import tracemalloc
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.errors import RequestError
from serve_app.model.config import BLOCK_SIZE, PREFIX_CACHE_BYTES
from serve_app.protocol.residual import Change, Reading
from tests.engine.scheduling.test_properties import check_accounting
from tests.support.digest import LOGITS, SOFT, digest, make_engine, visible
from tests.support.engines import ask, choices, drain, run_together

CONTEXT = [(n * n) % 11 for n in range(37)]


def scoring(engine, prompt, score_from=1, logprobs=1, max_tokens=0, **fields):
    request = ask(engine, prompt, score_from=score_from, logprobs=logprobs, max_tokens=max_tokens)
    return replace(request, **fields)


def change(value, positions=None, kind="add"):
    return Change(0, kind, np.array(value, np.float32).reshape(-1, 1), 1.0, positions)


def work(engine, requests):
    """Run requests, and return the number of tokens computed and of rows given to the head."""
    tokens, rows = [], []
    run, logits = engine.runner.run, engine.runner.logits
    engine.runner.run = lambda batch, *more: tokens.append(len(batch.tokens)) or run(batch, *more)
    engine.runner.logits = lambda hidden: rows.append(len(hidden)) or logits(hidden)
    run_together(engine, requests)
    engine.runner.run, engine.runner.logits = run, logits
    return sum(tokens), sum(rows)


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def engine(request):
    return make_engine(60, request.param, speculate=0)


def test_echoed_prompts_compute_their_prefix_once_in_a_cold_cache(engine):
    prompts = [[*CONTEXT, answer] for answer in range(4)]
    requests = [scoring(engine, prompt, max_tokens=1) for prompt in prompts]
    # Each later prompt needs the context's last row for its answer, and one row to sample from.
    assert work(engine, requests) == (38 + 3 * 2, 38 + 3 * 2)
    assert work(engine, [scoring(engine, prompts[2])]) == (1, 0)


def test_continuations_fork_at_the_last_token_of_their_context(engine):
    requests = [scoring(engine, CONTEXT + [n] * 5, len(CONTEXT), answers=(1,)) for n in range(4)]
    assert work(engine, requests) == (36 + 4 * 6, 4 * 6)


def test_one_token_answers_are_read_from_one_row(engine):
    request = scoring(engine, CONTEXT, len(CONTEXT), answers=(3, 1, 3, 0))
    assert work(engine, [request]) == (37, 1)


@pytest.mark.parametrize(
    ("first", "second", "is_cached"), [(5, 2, True), (9, 5, True), (1, 2, False), (6, 6, False)]
)
def test_up_to_five_alternatives_are_cached(engine, first, second, is_cached):
    work(engine, [scoring(engine, CONTEXT, logprobs=first)])
    again = work(engine, [scoring(engine, CONTEXT, logprobs=second)])
    assert again == ((1, 0) if is_cached else (37, 36))


def test_scores_are_added_to_blocks_that_were_cached_without_them(engine):
    work(engine, [ask(engine, CONTEXT, max_tokens=1)])
    assert work(engine, [scoring(engine, CONTEXT) for _ in range(3)]) == (37 + 2, 36)


@pytest.mark.parametrize(
    "apart",
    [{"key_id": "another"}, {"changes": (change(1),)}, {"changes": (change(1, (0,)),)}],
    ids=["key", "everywhere", "first token"],
)
def test_scores_are_kept_apart_as_blocks_are(engine, apart):
    work(engine, [scoring(engine, CONTEXT)])
    assert work(engine, [scoring(engine, CONTEXT, **apart)]) == (37, 36)


def test_a_prefix_is_shared_exactly_as_far_as_the_changes_agree(engine):
    def traced(*changes):
        return scoring(engine, CONTEXT, len(CONTEXT), answers=(1,), changes=changes)

    noise = change([5, 6], (1, 2))
    assert work(engine, [traced(noise)]) == (37, 1)
    assert work(engine, [traced(noise, change(7, (21,), "set"))]) == (37 - 21, 1)
    assert work(engine, [traced(change(5, (1,)), change(6, (2,)))]) == (1, 1)
    assert work(engine, [traced(change([5, 7], (1, 2)))]) == (37 - 2, 1)


def test_the_cache_keeps_within_its_stated_memory():
    engine = make_engine(40)
    prompts = np.random.default_rng(0).integers(0, 11, (8, 160)).tolist()
    tracemalloc.start()
    for prompt in prompts:
        run_together(engine, [scoring(engine, prompt, logprobs=9)])
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used < 40 * BLOCK_SIZE * PREFIX_CACHE_BYTES


def uncached_layers(request, output):
    """Return the digest model's two layers for each token, computed with no cache."""
    name = request.options.soft_prompt
    soft = SOFT[name][:, 0].astype(int).tolist() if name else []
    inputs = np.array([*soft, *request.prompt, *output])
    for _, kind, vectors, _, positions, _ in request.changes:
        places = range(len(inputs)) if positions is None else np.add(positions, len(soft))
        for place, value in zip(places, np.resize(vectors, len(places)), strict=True):
            if place < len(inputs):
                inputs[place] = value + (inputs[place] if kind == "add" else 0)
    digests = []
    for position, token in enumerate(inputs.tolist()):
        seen = [digests[j] for j in visible(position, request.options.attention_window)]
        digests.append(digest(token, position, seen))
    return np.array([inputs, digests])[:, len(soft) :]


def check_against_no_cache(request, choice):
    layers = uncached_layers(request, choice.token_ids)
    logprobs = LOGITS[layers[1]].log_softmax(1)
    end = len(request.prompt)
    tokens = [*request.prompt, *choice.token_ids]
    scored = [(n - 1, tokens[n]) for n in range(request.score_from or end, end)]
    scored += [(end - 1, answer) for answer in request.answers]
    scored += [(n - 1, tokens[n]) for n in range(end, len(tokens))]
    wanted = []
    for row, token in scored:
        values, ids = logprobs[row].topk(request.options.logprobs)
        top = tuple(zip(ids.tolist(), values.tolist(), strict=True))
        wanted.append((token, logprobs[row, token].item(), top))
    assert (choice.prompt_scores or []) + choice.scores == wanted
    if reading := request.reading:
        read = layers[list(reading.layers)]
        assert choice.prompt_states[..., 0].tolist() == read[:, reading.positions].tolist()
        if reading.new_tokens:
            assert choice.new_states[..., 0].tolist() == read[:, end - 1 : -1].tolist()


@st.composite
def arrivals(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    prompt = CONTEXT[: one_of(0, 5, 15, 16, 21, 21, 32, 37)]
    prompt += draw(st.lists(st.integers(0, 2), min_size=1, max_size=7))
    options = {
        "max_tokens": one_of(0, 0, 1, 1, 25),
        "logprobs": one_of(0, 1, 1, 2, 7),
        "score_from": one_of(None, 1, 1, min(20, len(prompt)), len(prompt)),
        "seed": one_of(0, 1),
        "temperature": one_of(0, 1),
    } | one_of({}, {}, {}, {}, {"n": 2}, {"attention_window": 16}, {"soft_prompt": "one"})
    pool = [change(1), change(3, (4,), "set"), change([1, 2], (20, 18)), change(2, (40,))]
    positions = tuple(draw(st.lists(st.integers(0, len(prompt) - 1), min_size=1, max_size=3)))
    reading = Reading(one_of((0,), (1,), (1, 0)), positions, new_tokens=draw(st.booleans()))
    fields = {
        "changes": one_of((), (), tuple(draw(st.lists(st.sampled_from(pool), max_size=2)))),
        "reading": one_of(None, None, reading),
        "answers": (2, 0) if options["score_from"] and not options["max_tokens"] else (),
    }
    return prompt, options, fields, one_of(0, 0, 0, 1, 2, 9), one_of(False, False, False, True)


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [False, True])
@settings(max_examples=80)
@given(st.lists(arrivals(), min_size=3, max_size=10), st.integers(4, 14), st.sampled_from([16, 40]))
def test_any_order_gives_the_uncached_result(overlap, plan, blocks, step_tokens):
    engine = make_engine(blocks, overlap, max_step_tokens=step_tokens)
    requests, events = [], []
    for prompt, options, fields, steps, aborts in plan:
        request = replace(ask(engine, prompt, **options), **fields)
        with suppress(RequestError):
            engine.add(request)
            requests += [] if aborts else [request]
        for _ in range(steps):
            events += engine.step()
            check_accounting(engine)
        if aborts:
            engine.abort(request.id)
    events += drain(engine)
    check_accounting(engine)
    for request in requests:
        own = choices(events, request)
        assert len(own) == request.options.n
        for choice in own:
            check_against_no_cache(request, choice)
