"""Whatever finishes with "stop" is what was asked for."""

import json
import random
import threading
import time
import weakref

import llguidance
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.engine import grammar_masks
from serve_app.engine.decoding.grammar import MatcherCursor
from serve_app.engine.outputs import DEAD_END
from serve_app.protocol.messages import merge_outputs
from tests.support.constraints import JUDGED, LABELS, SCHEMA, fits_schema
from tests.support.engines import (
    STORY,
    ask,
    choices,
    drain,
    load_engine,
    reference_greedy,
    run,
    run_together,
)
from tests.support.http import wait_until

pytestmark = pytest.mark.slow

WAYS = [
    {"temperature": 0},
    {"n": 3},
    {"best_of": 3, "top_p": 0.9},
    {"num_beams": 3, "n": 2},
    {"stop": ['"', "a", "+"], "stop_token_ids": [1], "ignore_eos": True, "min_tokens": 40},
    {"repetition_penalty": 1.5, "logprobs": 1},
]
ASKS = st.tuples(st.sampled_from(JUDGED), st.sampled_from(WAYS), st.integers(0, 999))
# Drafts come from the prompt, so some of them break the grammar.
PROMPT = '{"mood": "glad", "stars": 77, "tags": []}<|endoftext|> ababab-12 (((1+1)+1)) '


@pytest.fixture(scope="module", params=[False, True], ids=["in turn", "overlapped"])
def crowded(request, tiny_folder):
    engine = load_engine(tiny_folder, kv_cache_tokens=192, max_step_tokens=24)
    engine.runner.asynchronous = request.param
    return engine


def request_of(engine, constraint, way, seed, **more):
    options = {"structured_outputs": constraint, "seed": seed, "max_tokens": 40}
    return ask(engine, f"{seed} {PROMPT}", **options, **way, **more)


def test_in_any_batch_what_stops_is_valid_and_the_same_as_alone(crowded, tiny):
    stopped = []

    @settings(max_examples=12)
    @given(st.lists(ASKS, min_size=3, max_size=8))
    def check(asks):
        requests = [request_of(crowded, one, way, seed) for (one, _), way, seed in asks]
        for ((_, judge), _, _), request, found in zip(
            asks, requests, run_together(crowded, requests), strict=True
        ):
            assert len(found) == request.options.n
            for choice in found:
                assert choice.finish_reason == "length" or judge(choice.text), choice
                stopped.append(choice.finish_reason == "stop")
            [alone] = run_together(tiny, [request])
            assert [c.token_ids for c in found] == [c.token_ids for c in alone]

    check()
    stats = crowded.stats()
    assert sum(stopped) > len(stopped) / 2
    assert stats.preemptions and 0 < stats.accepted_tokens < stats.drafted_tokens


@settings(max_examples=10)
@given(st.sampled_from(JUDGED), st.integers(0, 999), st.integers(1, 12))
def test_a_request_resumes_in_the_middle(tiny, cramped, judged, seed, pieces):
    request = request_of(tiny, judged[0], {"n": 2}, seed, stream=True)
    tiny.add(request)
    events = drain(tiny)
    cramped.add(request.after(events[:pieces]))
    resumed = merge_outputs(events[:pieces] + drain(cramped))
    assert [c.text for c in choices(resumed, request)] == [c.text for c in choices(events, request)]


def test_a_constraint_that_the_model_meets_anyway_changes_nothing(trained, trained_folder):
    ids = trained.processor.tokenizer.encode(STORY[:60])
    anything = {"regex": "(?s).{200,}"}
    [choice] = run(trained, ids, temperature=0, max_tokens=16, structured_outputs=anything)
    assert choice.token_ids == reference_greedy(trained_folder, ids, 16)


@pytest.mark.parametrize("label", LABELS)
def test_each_label_can_be_spelt(trained, label):
    """Pythia's tokenizer would compose the accent, and read the end token's name as that token."""
    [choice] = run(trained, "Say:", structured_outputs={"choice": [label]}, max_tokens=30)
    assert (choice.text, choice.finish_reason) == (label, "stop")


@pytest.mark.parametrize(
    "options",
    [
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": SCHEMA},
            }
        },
        {"response_format": {"type": "json_object", "value": SCHEMA}},
        {"structured_outputs": {"json": json.dumps(SCHEMA), "whitespace_pattern": " ?"}},
    ],
)
def test_the_ways_to_give_a_schema(trained, options):
    found = run(trained, "A review as JSON: ", n=4, seed=0, max_tokens=80, **options)
    assert [c.finish_reason == "stop" and fits_schema(c.text) for c in found] == [True] * 4


def test_any_object(trained):
    prompt = '{"a": 1}\n{"b": 2}\n{"c": 3}\n'
    [choice] = run(trained, prompt, temperature=0, response_format={"type": "json_object"})
    assert isinstance(json.loads(choice.text), dict)


@pytest.mark.parametrize("way", [{}, {"temperature": 0}, {"num_beams": 2}, {"logprobs": 1}])
def test_a_dead_end_fails_only_its_own_request(trained, way):
    """This model's end token is 0, which is also the best of a row that has nothing left."""
    stuck = ask(
        trained, "a", structured_outputs={"regex": "[0-9]"}, allowed_token_ids=[0, 99], **way
    )
    [failure], [other] = run_together(trained, [stuck, ask(trained, "a", ignore_eos=True)])
    assert (failure.error, other.finish_reason) == (DEAD_END, "length")


def test_beams_repeat_when_there_are_too_few_texts(tiny):
    found = run(tiny, "a", allowed_token_ids=[7], num_beams=3, n=3, max_tokens=2)
    assert [choice.token_ids for choice in found] == [[7, 7]] * 3


def test_others_go_on_while_a_grammar_compiles_once(tiny_folder, monkeypatch):
    gate, threads, compile_ = threading.Event(), [], llguidance.LLMatcher

    def held(*grammar, **how):
        threads.append(threading.current_thread())
        gate.wait()
        return compile_(*grammar, **how)

    monkeypatch.setattr(llguidance, "LLMatcher", held)
    engine = load_engine(tiny_folder)
    waiting, free = ask(engine, "a", structured_outputs={"regex": "b"}), ask(engine, "a")
    engine.add(waiting)
    engine.add(free)
    while not (events := engine.step()):
        pass
    gate.set()
    assert events[0].request_id == free.id
    assert drain(engine)[0].text == run(engine, "a", structured_outputs={"regex": "b"})[0].text
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


def test_a_request_can_be_aborted_while_it_compiles(tiny):
    request = ask(tiny, "a", structured_outputs={"regex": "x+"})
    tiny.add(request)
    tiny.abort(request.id)
    assert not tiny.busy


@pytest.mark.parametrize("overlap", [False, True])
def test_late_masks_change_no_token(tiny, tiny_folder, monkeypatch, overlap):
    """Some masks miss their step, beside drafts, preemption, windows and bidirectional prompts."""
    ways = [*WAYS, {"attention_window": 16}, {"prefix_lm": True, "n": 2}, {"score_from": 1}]
    requests = [
        request_of(tiny, JUDGED[n % len(JUDGED)][0], ways[n % len(ways)], n) for n in range(18)
    ]
    # These two grow past the cache together, so someone is preempted whichever masks are late.
    requests[:0] = [ask(tiny, prompt, max_tokens=150, ignore_eos=True) for prompt in "ab"]
    expected = run_together(tiny, requests)
    mask_after, chance, late = MatcherCursor.mask_after, random.Random(0), []

    def sometimes_slow(cursor, tokens):
        time.sleep(0.012 if chance.random() < 0.1 else 0)
        return mask_after(cursor, tokens)

    def noting_late(masks, rows, before_sampling=grammar_masks.GrammarMasks.before_sampling):
        late.append(before_sampling(masks, rows))
        return late[-1]

    monkeypatch.setattr(MatcherCursor, "mask_after", sometimes_slow)
    monkeypatch.setattr(grammar_masks.GrammarMasks, "before_sampling", noting_late)
    monkeypatch.setitem(grammar_masks.PATIENCE_SECONDS, "cpu", 0.005)
    engine = load_engine(tiny_folder, kv_cache_tokens=256, max_step_tokens=48)
    engine.runner.asynchronous = overlap
    for found, wanted in zip(run_together(engine, requests), expected, strict=True):
        assert [c.token_ids for c in found] == [c.token_ids for c in wanted]
        assert len(found[0].prompt_scores or ()) == len(wanted[0].prompt_scores or ())
    assert any(late) and engine.stats().preemptions


@pytest.mark.parametrize("way", [{"n": 4}, {"num_beams": 4}])
def test_others_go_on_while_masks_are_computed_and_an_abort_stops_them(crowded, monkeypatch, way):
    gate, held, mask_after = threading.Event(), [], MatcherCursor.mask_after

    def hold_one_grammar(cursor, tokens):
        mask = mask_after(cursor, tokens)
        if sum(map(int.bit_count, mask or b"")) > 1000:
            held.append(weakref.ref(cursor))
            gate.wait()
        return mask

    monkeypatch.setattr(MatcherCursor, "mask_after", hold_one_grammar)
    slow = ask(crowded, "a", structured_outputs={"regex": ".+"}, max_tokens=1, **way)
    others = [ask(crowded, "a"), ask(crowded, "a", structured_outputs={"choice": ["b"]})]
    crowded.add(slow)
    while not held:
        crowded.step()
    for request in others:
        crowded.add(request)
    events = []
    while len(events) < len(others):
        events += crowded.step()
    assert {event.request_id for event in events} == {request.id for request in others}
    crowded.abort(slow.id)
    gate.set()
    assert drain(crowded) == []
    run(crowded, "a", max_tokens=1)  # The scheduler refers to the latest step's requests.
    wait_until(lambda: held[0]() is None)  # The cursor is freed once its job has ended.
    assert len(held) == 1


@pytest.mark.parametrize("way", [{}, {"num_beams": 2}])
def test_a_grammar_past_its_budget_fails_only_its_own_request(tiny, monkeypatch, way):
    monkeypatch.setattr(grammar_masks, "BUDGET_SECONDS", 0.001)
    monkeypatch.setattr(grammar_masks, "BUDGET_SECONDS_A_MASK", 0)
    ambiguous = {"grammar": "start: x\nx: x x x | x x | /./"}
    costly = ask(tiny, "a", structured_outputs=ambiguous, **way)
    [failure], [other] = run_together(tiny, [costly, ask(tiny, "a", ignore_eos=True)])
    assert "too costly" in failure.error and failure.error_field == "structured_outputs"
    assert other.finish_reason == "length"
