"""No call holds up another."""

import random
from dataclasses import replace

import pytest

from serve_app.protocol.scoring import scoring_requests
from tests.support.digest import make_engine
from tests.support.engines import ask, drain

FEW_STEPS = 3
LONG = {"max_tokens": 200, "ignore_eos": True}
LONG_TEXT = random.Random(0).choices([1, 2, 3], k=9000)
"""A text that does not repeat, so that the prefix cache cannot supply its scores."""
pytestmark = pytest.mark.parametrize("overlap", [False, True])


def prompt(number, length=3):
    return [number % 11, number // 11 % 11, number // 121 % 11] + [5] * (length - 3)


def add_call(engine, requests, name="large"):
    for request in requests:
        engine.add(replace(request, group_id=name))


def steps_to_answer(engine, request, most=100):
    engine.add(request)
    for steps in range(1, most):
        if any(event.request_id == request.id for event in engine.step()):
            return steps
    raise AssertionError("it was never answered")


HOGS = {
    "256 prompts": lambda e: [ask(e, prompt(n), **LONG) for n in range(256)],
    "8 prompts with n=16": lambda e: [ask(e, prompt(n), n=16, **LONG) for n in range(8)],
    "a long text to score": lambda e: scoring_requests(e.processor, LONG_TEXT),
    "one long prompt": lambda e: [ask(e, prompt(1, 9000), attention_window=16)],
    "an urgent call": lambda e: [ask(e, prompt(n), priority=-9, **LONG) for n in range(256)],
}


@pytest.mark.slow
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


def add_as(engine, name, priority=0):
    """A call of one short request, from the key that its name begins with."""
    request = ask(engine, prompt(1), priority=priority, max_tokens=2, ignore_eos=True)
    engine.add(replace(request, id=name, key_id=name[0]))


def test_priority_orders_only_its_own_keys_calls(overlap):
    engine = make_engine(400, overlap, max_batch_size=1, speculate=0)
    for name, priority in {"b1": 0, "b2": 0, "a1": 0, "c1": 5, "a2": -9, "d1": -9}.items():
        add_as(engine, name, priority)
    assert [event.request_id[0] for event in drain(engine)] == [*"bacdba"]


def test_one_urgent_call_after_another_does_not_hold_up_another_key(overlap):
    engine = make_engine(400, overlap, max_batch_size=2, speculate=0)
    engine.add(replace(ask(engine, prompt(1), **LONG), key_id="a"))
    for name in ("a1", "b1"):
        add_as(engine, name)
    ended = []
    for number in range(2, 12):
        add_as(engine, f"a{number}", -9)
        ended += [event.request_id for event in engine.step()]
    assert ended[0] == "b1"


@pytest.mark.parametrize("blocks", [4000, 40], ids=["roomy", "cache full"])
def test_one_keys_thousand_calls_do_not_hold_up_anothers_one(overlap, blocks):
    engine = make_engine(blocks, overlap, max_batch_size=16, speculate=0)
    for number in range(1000):
        engine.add(replace(ask(engine, prompt(number), **LONG), key_id="hog"))
    for _ in range(40):
        engine.step()
    newcomer = replace(ask(engine, prompt(999, 40), max_tokens=4, ignore_eos=True), key_id="other")
    assert steps_to_answer(engine, newcomer) <= 4 + FEW_STEPS


def test_a_key_has_a_prefix_cache_of_its_own(overlap):
    engine = make_engine(400, overlap)
    cached = []
    for key in ("a", "b", "a", "b", ""):
        engine.add(replace(ask(engine, prompt(1, 40)), key_id=key))
        cached += [event.cached_tokens for event in drain(engine)]
    assert cached == [0, 0, 32, 32, 0]


@pytest.mark.parametrize("waiting", [1, 20])
def test_a_request_that_fits_goes_ahead_of_those_that_do_not(overlap, waiting):
    engine = make_engine(33, overlap, speculate=0)
    for number in range(2 + waiting):
        engine.add(ask(engine, prompt(number, 176), max_tokens=40, ignore_eos=True))
    for _ in range(3):
        engine.step()
    assert engine.stats().waiting == waiting
    small = ask(engine, prompt(999), max_tokens=2, ignore_eos=True)
    assert steps_to_answer(engine, small) <= 2 + FEW_STEPS


def test_those_that_go_ahead_do_not_starve_a_large_request(overlap):
    engine = make_engine(17, overlap, speculate=0)
    engine.add(ask(engine, prompt(1, 100), max_tokens=20, ignore_eos=True))
    engine.step()
    large = ask(engine, prompt(2, 230), max_tokens=4, ignore_eos=True)
    engine.add(large)
    ended = []
    for number in range(20 + 4 + 2 * FEW_STEPS):
        engine.add(ask(engine, prompt(number + 3), max_tokens=6, ignore_eos=True))
        ended += [event.request_id for event in engine.step()]
    assert ended.index(large.id) > 1


def test_a_request_that_fits_the_batch_goes_ahead_of_a_wider_one(overlap):
    engine = make_engine(400, overlap, max_batch_size=8, speculate=0)
    for number in range(2):
        engine.add(ask(engine, prompt(number), n=6, **LONG))
    small = ask(engine, prompt(999), max_tokens=2, ignore_eos=True)
    assert steps_to_answer(engine, small) <= 2 + FEW_STEPS
