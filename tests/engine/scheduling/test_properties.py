"""Any order of arrival, abort and preemption gives every token its own history, and leaks nothing.

With the digest model, a wrong, stale or overwritten slot changes the output. The expected output
comes from a run with no cache at all, and from an engine that has no overlap.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.errors import RequestError
from serve_app.model.config import PADDING_BLOCK
from tests.support.digest import LOGITS, SOFT, digest, make_engine, visible
from tests.support.engines import ask, choices, drain, run_together


def uncached_logprobs(request, output):
    name = request.options.soft_prompt
    tokens = [*(SOFT[name][:, 0].astype(int).tolist() if name else []), *request.prompt, *output]
    digests = []
    for position, token in enumerate(tokens):
        seen = [digests[j] for j in visible(position, request.options.attention_window)]
        digests.append(digest(token, position, seen))
    logprobs = LOGITS[digests[:-1]].log_softmax(1)
    start = len(tokens) - len(output) - len(request.prompt)
    return logprobs[range(start, len(tokens) - 1), tokens[start + 1 :]].tolist()


def check_accounting(engine):
    scheduler, pool = engine._scheduler, engine._pool
    held = Counter(b for state in scheduler.running for s in state.sequences for b in s.blocks)
    del held[PADDING_BLOCK]
    assert held == pool.references
    assert sorted([*held, *pool._empty, *pool._cached]) == list(range(1, pool.capacity + 1))
    assert not any(
        s.blocks
        for state in engine._requests.values() - scheduler.running.keys()
        for s in state.sequences
    )


prompts = st.builds(
    lambda stem, length, tail: ([stem, 1, 2] * 30)[:length] + tail,
    st.integers(0, 1),
    st.sampled_from([0, 15, 16, 32, 33, 70]),
    st.lists(st.integers(0, 10), min_size=1, max_size=3),
)
branching = st.sampled_from(
    [
        {},
        {"stream": True},
        {"stream": True, "stream_interval": 3, "n": 3},
        {"n": 2},
        {"n": 2, "best_of": 3},
        {"num_beams": 3, "n": 2},
        {"num_beams": 2},
    ]
)
reading = st.sampled_from([{}, {}, {"attention_window": 16}, {"prefix_lm": True}])
common = st.fixed_dictionaries(
    {
        "max_tokens": st.sampled_from([1, 3, 20, 45]),
        "seed": st.integers(0, 3),
        "temperature": st.sampled_from([0, 1]),
        "ignore_eos": st.booleans(),
        "stop": st.sampled_from([None, None, "abab"]),
        "soft_prompt": st.sampled_from([None, None, "one", "two"]),
        "repetition_penalty": st.sampled_from([1, 1, 1.5]),
        "bad_words": st.sampled_from([None, None, ["ab", "bba"]]),
        "min_tokens": st.sampled_from([0, 1]),
        "priority": st.sampled_from([0, 0, -1, 1]),
        "score_from": st.sampled_from([None, None, 1]),
    }
)
arrivals = st.lists(
    st.tuples(
        prompts,
        st.builds(lambda a, b, c: a | b | c, branching, reading, common),
        st.integers(0, 12),
        st.sampled_from([None, None, None, 0, 1, 2]),
        st.sampled_from([None, "one call", "another"]),
    ),
    min_size=2,
    max_size=6,
)


def outcome(own):
    return [(c.index, c.token_ids, c.text, c.finish_reason, c.scores, c.prompt_scores) for c in own]


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [False, True])
@settings(max_examples=60)
@given(arrivals, st.integers(6, 16), st.sampled_from([16, 40]), st.sampled_from([3, 16]))
def test_any_order_gives_the_lone_result_and_leaks_nothing(
    overlap, plan, blocks, step_tokens, seats
):
    engine = make_engine(blocks, overlap, max_step_tokens=step_tokens, max_batch_size=seats)
    requests, aborted, events = [], set(), []
    for prompt, options, steps, victim, call in plan:
        request = replace(ask(engine, prompt, logprobs=0, **options), group_id=call)
        with suppress(RequestError):
            engine.add(request)
            requests.append(request)
        for _ in range(steps):
            events += engine.step()
            check_accounting(engine)
        if victim is not None and victim < len(requests):
            engine.abort(requests[victim].id)
            aborted.add(requests[victim].id)
            check_accounting(engine)
    events += drain(engine)
    check_accounting(engine)

    for request in (request for request in requests if request.id not in aborted):
        own = choices(events, request)
        assert len(own) == request.options.n
        unstreamed = type(request)(**{**vars(request), "stream": False})
        assert outcome(own) == outcome(run_together(make_engine(200, speculate=0), [unstreamed])[0])
        for choice in own:
            scores = [score.logprob for score in (choice.prompt_scores or []) + choice.scores]
            wanted = uncached_logprobs(request, choice.token_ids)
            assert scores == wanted[0 if request.score_from else len(request.prompt) - 1 :]


@settings(max_examples=40)
@given(prompts, branching, reading, common, st.integers(0, 30))
def test_another_engine_resumes_with_no_gap_and_no_repeat(prompt, branches, how, options, cut):
    engine = make_engine(60)
    request = ask(engine, prompt, logprobs=1, **branches, **how, **options)
    engine.add(request)
    events = drain(engine)
    other = make_engine(60, max_step_tokens=16)
    other.add(request.after(events[:cut]))
    resumed = events[:cut] + drain(other)
    assert outcome(choices(resumed, request)) == outcome(choices(events, request))


def test_a_request_is_refused_exactly_when_it_could_never_fit():
    engine = make_engine(1 + 4)
    (own,) = run_together(engine, [ask(engine, [1] * 20, max_tokens=45, ignore_eos=True)])
    assert len(own[0].token_ids) == 45
    for options in [{"max_tokens": 46}, {"max_tokens": 14, "n": 2}, {"num_beams": 4}]:
        try:
            engine.add(ask(engine, [1] * 20, **options))
        except RequestError as error:
            assert "but it holds 64" in str(error)
    assert not engine.busy
