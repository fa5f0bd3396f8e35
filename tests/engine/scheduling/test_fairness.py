"""No call holds up another."""

from dataclasses import replace

import pytest

from serve_app.protocol.scoring import scoring_requests
from tests.support.digest import make_engine
from tests.support.engines import ask, drain

FEW_STEPS = 3
LONG = {"max_tokens": 200, "ignore_eos": True}
pytestmark = pytest.mark.parametrize("overlap", [False, True])


def prompt(number, length=3):
    return [number % 11, number // 11 % 11, number // 121 % 11] + [5] * (length - 3)


def add_call(engine, requests, name="large"):
    for request in requests:
        engine.add(replace(request, call=name))


def steps_to_answer(engine, request, most=100):
    engine.add(request)
    for steps in range(1, most):
        if any(event.request_id == request.id for event in engine.step()):
            return steps
    raise AssertionError("it was never answered")


HOGS = {
    "256 prompts": lambda e: [ask(e, prompt(n), **LONG) for n in range(256)],
    "8 prompts with n=16": lambda e: [ask(e, prompt(n), n=16, **LONG) for n in range(8)],
    "a long text to score": lambda e: scoring_requests(e.intake, [1, 2, 3] * 3000),
    "one long prompt": lambda e: [ask(e, prompt(1, 9000), attention_window=16)],
    "an urgent call": lambda e: [ask(e, prompt(n), priority=-9, **LONG) for n in range(256)],
}


@pytest.mark.parametrize("blocks", [4000, 240], ids=["roomy", "cache full"])
@pytest.mark.parametrize("hog", HOGS)
def test_a_newcomer_is_answered_within_a_few_steps(overlap, hog, blocks):
    engine = make_engine(blocks, overlap, max_step_tokens=256, speculate=0)
    add_call(engine, HOGS[hog](engine))
    for _ in range(20):
        engine.step()
    newcomer = ask(engine, prompt(999, 40), max_tokens=4, ignore_eos=True)
    assert steps_to_answer(engine, newcomer) <= 4 + FEW_STEPS
    assert engine.busy


def test_two_large_calls_advance_evenly(overlap):
    engine = make_engine(4000, overlap, max_batch_size=8, speculate=0)
    for name in "ab":
        requests = [ask(engine, prompt(n), max_tokens=5, ignore_eos=True) for n in range(40)]
        add_call(engine, [replace(r, id=f"{name}{n}") for n, r in enumerate(requests)], name)
    first_half = [event.request_id[0] for event in drain(engine)[:40]]
    assert 16 <= first_half.count("a") <= 24


def test_a_lower_priority_goes_first_and_the_oldest_does_not_starve(overlap):
    engine = make_engine(400, overlap, max_batch_size=2, speculate=0)
    options = {"max_tokens": 6, "ignore_eos": True}
    for name, priority in {"oldest": 9, "patient": 5, "plain": 0, "urgent": -1}.items():
        engine.add(replace(ask(engine, prompt(1), priority=priority, **options), id=name))
    ended = []
    for number in range(40):
        ended += [event.request_id for event in engine.step()]
        if number > 7:
            engine.add(ask(engine, prompt(number), priority=-5, **options))
    assert {*ended[:2]} == {"oldest", "urgent"}
    assert {"patient", "plain"} <= {*ended}


def test_a_stream_of_short_prompts_does_not_shut_out_a_long_one(overlap):
    engine = make_engine(4000, overlap, max_step_tokens=16, speculate=0)
    long = ask(engine, prompt(1, 160), max_tokens=1)
    engine.add(long)
    ended = []
    for number in range(2 * 10 + FEW_STEPS):
        engine.add(ask(engine, prompt(number + 2, 16), max_tokens=1))
        ended += [event.request_id for event in engine.step()]
    assert long.id in ended
