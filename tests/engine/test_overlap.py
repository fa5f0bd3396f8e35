"""A step is launched before the one before it is collected, and the tokens stay the same."""

import pytest

from serve_app.loading import build_engine, prepare
from serve_app.model.build import build_runner
from serve_app.model.precision import torch_dtype
from serve_app.settings.engine import EngineSettings
from tests.support.digest import make_engine
from tests.support.engines import STORY, ask, drain, run_together


def device_calls(engine):
    calls, run = [], engine.runner.run
    engine.runner.run = lambda *step: calls.append("launch") or run(*step)
    engine.runner.fence = lambda: lambda: calls.append("wait")
    return calls


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n": 3},
        {"repetition_penalty": 1.3, "bad_words": "ab", "min_tokens": 3},
        {"logprobs": 2},
        {"num_beams": 3, "n": 3},
    ],
)
def test_the_device_always_has_its_next_step_and_is_waited_for_once_a_step(options):
    engine = make_engine(60, overlap=True, speculate=0)
    calls = device_calls(engine)
    engine.add(ask(engine, [1], max_tokens=5, ignore_eos=True, **options))
    drain(engine)
    assert calls == ["launch", *["launch", "wait"] * 4, "wait"]
    assert engine.runner.carried == 4 * options.get("n", 1)


def test_a_step_with_beams_that_a_stop_string_may_end_is_waited_for():
    engine = make_engine(60, overlap=True)
    calls = device_calls(engine)
    engine.add(ask(engine, [1], max_tokens=3, min_tokens=3, num_beams=2, stop="ab"))
    drain(engine)
    assert calls == ["launch", "wait"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("crowd", [0, 7], ids=["alone", "in a crowd"])
def test_real_text_is_unchanged(trained_folder, crowd):
    info, parts = prepare(
        EngineSettings(model=trained_folder, kv_cache_tokens=256, max_step_tokens=48)
    )
    runner = build_runner(info.config, parts, torch_dtype(info.dtype), info.settings)
    asks = [{"prompt": "red, green, blue, " * 3, "temperature": 0}]
    asks += [
        *({"prompt": STORY[n * 20 :][:40], "seed": n, "top_p": 0.8} for n in range(4)),
        {"prompt": STORY, "seed": 1, "n": 2, "stop": ","},
        {"prompt": STORY, "seed": 2, "frequency_penalty": 1, "logit_bias": {0: 9}},
        {"prompt": STORY[:99], "num_beams": 2},
    ][:crowd]
    texts = []
    for overlap in (False, True):
        runner.asynchronous = overlap
        engine = build_engine(info, (), runner)
        answers = run_together(engine, [ask(engine, max_tokens=48, **given) for given in asks])
        texts.append([choice.token_ids for choices in answers for choice in choices])
        assert engine.stats().preemptions if crowd else engine.stats().accepted_tokens
    assert texts[0] == texts[1]
