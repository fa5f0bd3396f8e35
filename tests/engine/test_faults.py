"""One request's trouble never reaches its neighbours."""

import math
import shutil

import pytest
import torch

from serve_app.errors import RequestError
from serve_app.model.runner import CPU_PROMPT_ROWS
from tests.support.engines import ask, drain, load_engine, random_ids, run, run_together

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("step_tokens", [40, 512])
def test_nan_fails_its_own_request_and_poisons_no_block(tiny_folder, step_tokens):
    engine = load_engine(tiny_folder, kv_cache_tokens=160, max_step_tokens=step_tokens)
    engine.runner.model.embedding[0][13] = torch.nan
    prefix = random_ids(36)
    options = {"max_tokens": 20, "seed": 0}
    healthy = load_engine(tiny_folder)
    wanted = [run(healthy, p, **options)[0].token_ids for p in ([1, 2], prefix)]
    requests = [ask(engine, p, **options) for p in ([1, 2], [*prefix, 13, *prefix], prefix)]
    (before,), (poisoned,), (after,) = run_together(engine, requests)
    assert poisoned.finish_reason == "error" and "not finite" in poisoned.error
    assert [before.token_ids, after.token_ids] == wanted


def test_out_of_memory_fails_only_the_requests_of_that_step(tiny_folder, monkeypatch):
    engine = load_engine(tiny_folder, max_batch_size=2)
    requests = [ask(engine, random_ids(40), max_tokens=3, seed=0) for _ in range(3)]
    engine.add(requests[0])
    engine.step()
    for request in requests[1:]:
        engine.add(request)

    def exhausted(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(engine.runner, "run", exhausted)
        failed = engine.step()
    assert [(e.request_id, e.finish_reason) for e in failed] == [
        (r.id, "error") for r in requests[:2]
    ]
    assert [(e.request_id, len(e.token_ids)) for e in drain(engine)] == [(requests[2].id, 3)]


def test_a_full_length_prompt_in_float16_with_huge_attention_scores(tiny_folder, tmp_path):
    from safetensors.torch import load_file, save_file

    shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True)
    weights = load_file(tiny_folder / "model.safetensors")
    for name in (name for name in weights if "q_proj" in name or "k_proj" in name):
        weights[name] = weights[name] * 200
    save_file(weights, tmp_path / "model.safetensors")
    engine = load_engine(tmp_path, dtype="float16")
    (choice,) = run(engine, random_ids(2040), max_tokens=8, ignore_eos=True, score_from=2000)
    assert len(choice.token_ids) == 8
    assert all(math.isfinite(score.logprob) for score in choice.prompt_scores)


def test_logits_of_long_prompts_come_in_slices(tiny_folder, monkeypatch):
    engine = load_engine(tiny_folder, max_step_tokens=2048)
    sizes, logits = [], engine.runner.logits
    monkeypatch.setattr(engine.runner, "logits", lambda h: sizes.append(len(h)) or logits(h))
    requests = [ask(engine, random_ids(400, n), max_tokens=0, score_from=1) for n in range(2)]
    assert [len(own[0].prompt_scores) for own in run_together(engine, requests)] == [399, 399]
    assert max(sizes) == CPU_PROMPT_ROWS


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([0] * 2040, {"max_tokens": 9}, r"max_tokens: 2040 prompt tokens \+ 9 .* limit is 2048"),
        ("x" * 2_000_000, {}, "prompt: has 2000000 characters"),
        ([50400], {}, "prompt: token ids run from 0 to 50399"),
        ([True], {}, "prompt: token ids"),
        ("\ud800", {}, "prompt: has a lone surrogate"),
        ("a", {"temperature": math.nan}, "temperature: must be a finite number"),
        ("a", {"max_tokens": -1}, "max_tokens: must be at least 0"),
        ("a", {"max_tokens": 2.5}, "max_tokens: must be a whole number"),
        ("a", {"logit_bias": {1: math.nan}}, "logit_bias: values must be between"),
        ("a", {"logit_bias": {-1: 1}}, "logit_bias: token ids"),
        ("a", {"stop": ["x"] * 65}, "stop: has 65 strings; the limit is 64"),
        ("a", {"stop": ""}, "stop: strings must have 1 to 256"),
        ("a", {"temprature": 1}, "did you mean temperature"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_bad_input_names_the_field_and_the_limit(tiny, prompt, options, message):
    with pytest.raises(RequestError, match=message):
        ask(tiny, prompt, **options)
