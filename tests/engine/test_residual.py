"""An engine's hidden states, changes, lens and cached scores, against transformers with hooks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from serve_app.engine.scheduling import scheduler
from serve_app.protocol.residual import Change, Reading
from tests.support import hooks
from tests.support.engines import ask, load_engine, random_ids, reference, run_together

PROMPT = random_ids(41)
EVERY_LAYER = (0, 1, 2)
VECTORS = np.random.default_rng(0).standard_normal((4, 1, 64), np.float32)
CHANGES = (
    Change(1, "add", VECTORS[0], 0.5),
    Change(0, "set", VECTORS[1:3, 0], 2.0, (43, 7)),
    Change(2, "remove", VECTORS[3] / np.linalg.norm(VECTORS[3]), 1.0, (3, 40, 45)),
)


def hooked(folder, ids, changes=()):
    """Return transformers' residual stream [layers, positions, width], and log-probabilities."""
    interventions = [
        {"layer": one.layer, one.kind: one.vectors, "scale": one.scale}
        | ({"positions": one.positions} if one.positions else {})
        for one in changes
    ]
    states, logits = hooks.hooked(folder, ids, interventions)
    return states.numpy(), logits.log_softmax(1)


def reading(engine, prompt, wanted, changes=(), **options):
    request = ask(engine, prompt, **{"max_tokens": 0} | options)
    return replace(request, reading=wanted, changes=changes)


def close(got, wanted):
    np.testing.assert_allclose(got, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("changes", [(), CHANGES], ids=["plain", "changed"])
def test_states_of_a_chunked_prompt(cramped, tiny_folder, changes):
    states, _ = hooked(tiny_folder, PROMPT, changes)
    kinds = [
        Reading((2, 0), (40, 3, 3, 25)),
        Reading((1,), (40,)),
        Reading((0,), (7,)),
        Reading(EVERY_LAYER, tuple(range(41)), mean=True),
    ]
    requests = [reading(cramped, PROMPT, kind, changes) for kind in kinds]
    for kind, (output,) in zip(kinds, run_together(cramped, requests), strict=True):
        wanted = states[list(kind.layers)][:, list(kind.positions)]
        close(output.prompt_states, wanted.mean(1, keepdims=True) if kind.mean else wanted)


def test_the_lens(cramped, tiny_folder):
    states, _ = hooked(tiny_folder, PROMPT, CHANGES)
    model = reference(tiny_folder)
    top = model.lm_head(model.transformer.ln_f(torch.tensor(states))).log_softmax(2).topk(3)
    request = reading(cramped, PROMPT, Reading(EVERY_LAYER, tuple(range(41)), lens=3), CHANGES)
    ((output,),) = run_together(cramped, [request])
    assert output.lens.token_ids.tolist() == top.indices.tolist()
    close(output.lens.logprobs, top.values)


@pytest.mark.slow
def test_changed_text_and_its_states_survive_preemption_and_drafts(tiny_folder):
    engine = load_engine(tiny_folder, kv_cache_tokens=160, max_step_tokens=24)
    wanted = Reading((2, 1), new_tokens=True)
    # Two allowed tokens make the text repeat itself, so that drafts are accepted.
    options = {"max_tokens": 40, "allowed_token_ids": [5, 6], "logprobs": 0, "score_from": 1}
    requests = [
        reading(engine, PROMPT, wanted, CHANGES[n:], seed=n, **options | more)
        for n, more in enumerate([{"temperature": 0}, {"n": 2}, {"best_of": 2}])
    ]
    for request, own in zip(requests, run_together(engine, requests), strict=True):
        for choice in own:
            ids = PROMPT + choice.token_ids
            states, logprobs = hooked(tiny_folder, ids, request.changes)
            close(choice.new_states, states[[2, 1], 40:-1])
            scores = [score.logprob for score in choice.prompt_scores + choice.scores]
            close(scores, logprobs[range(len(ids) - 1), ids[1:]])
    assert engine.stats().preemptions and engine.stats().accepted_tokens


def test_a_changed_stream_resumes_on_another_engine(tiny, cramped):
    request = ask(tiny, PROMPT, stream=True, max_tokens=12, seed=0, ignore_eos=True)
    request = replace(request, changes=CHANGES)
    ((whole,),) = run_together(tiny, [request])
    sent = replace(whole, token_ids=whole.token_ids[:4], finish_reason=None)
    ((rest,),) = run_together(cramped, [request.after([sent])])
    assert rest.token_ids == whole.token_ids[4:]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16"}, {"kv_dtype": "int8"}], ids=str)
def test_cached_scores_and_crowded_states_have_the_bits_of_lone_fresh_ones(tiny_folder, settings):
    tiny = load_engine(tiny_folder, **settings)

    def requests(key):
        prompts = [PROMPT[:length] + random_ids(9, length) for length in (41, 41, 37, 16, 5)]
        for n, prompt in enumerate(prompts):
            scoring = ask(tiny, prompt, max_tokens=0, score_from=1, logprobs=3)
            states = reading(tiny, prompt, Reading((1,), (len(prompt) - 1,)), CHANGES[n % 2 :])
            yield from (replace(one, key_id=key(n)) for one in (scoring, states))

    alone = [run_together(tiny, [one])[0][0] for one in requests(lambda n: f"alone {n}")]
    crowd = [own[0] for own in run_together(tiny, list(requests(lambda _: "crowd")))]
    assert [one.cached_tokens for one in alone] == [0] * 10
    assert [one.cached_tokens for one in crowd[::2]] == [0, 49, 36, 15, 4]
    for one, other in zip(alone, crowd, strict=True):
        assert one.prompt_scores == other.prompt_scores
        assert np.array_equal(one.prompt_states, other.prompt_states)


def test_layers_past_the_deepest_one_read_do_not_run(tiny):
    for layer in EVERY_LAYER:
        before = tiny.runner.progress()
        run_together(tiny, [reading(tiny, random_ids(5, layer), Reading((layer,), (4,)))])
        assert tiny.runner.progress() - before == layer


def test_a_step_reads_a_bounded_number_of_states(tiny, tiny_folder, monkeypatch):
    monkeypatch.setattr(scheduler, "STEP_STATES", 30)
    sizes, run = [], tiny.runner.run

    def counting(batch, *more):
        sizes.append(sum(len(read.rows) for read in batch.taps.reads))
        return run(batch, *more)

    monkeypatch.setattr(tiny.runner, "run", counting)
    everything = Reading(EVERY_LAYER, tuple(range(41)))
    prompts = [PROMPT, PROMPT[::-1]]
    outputs = run_together(tiny, [reading(tiny, prompt, everything) for prompt in prompts])
    assert max(sizes) == 30
    for prompt, (output,) in zip(prompts, outputs, strict=True):
        close(output.prompt_states, hooked(tiny_folder, prompt)[0])


@pytest.mark.parametrize("wanted", [None, Reading((2,), (40,)), Reading((1,), (40,), lens=1)])
def test_a_request_that_steers_itself_into_nan_fails_alone(tiny, wanted):
    huge = Change(1, "add", np.full((1, 64), 3e38, np.float32), 10.0, (20, 40))
    options = {"max_tokens": 5, "seed": 0}
    ((before,),) = run_together(tiny, [replace(ask(tiny, PROMPT, **options), key_id="apart")])
    broken = reading(tiny, PROMPT, wanted, (huge,), max_tokens=0 if wanted else 5)
    (failed,), (beside,) = run_together(tiny, [broken, ask(tiny, PROMPT, **options)])
    assert (failed.finish_reason, failed.error_field) == ("error", "interventions")
    assert beside.token_ids == before.token_ids
