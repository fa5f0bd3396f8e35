"""Pooled hidden states do not depend on how the engine came to compute them."""

import numpy as np
import pytest

from serve_app.loading import build_engine, prepare
from serve_app.protocol.options import Options
from serve_app.settings.engine import EngineSettings
from tests.support.engines import ask, load_engine, random_ids, reference, run_together
from tests.support.heads import weighted_mean
from tests.support.ranks import engine_with_followers

PROMPTS = [random_ids(length, length) for length in (1, 17, 90, 300)]


def pooling(engine, prompt, mode="weightedmean"):
    return engine.processor.request(prompt, Options(max_tokens=0), pooling=mode)


def pooled(engine, prompts, beside=(), **how):
    requests = [pooling(engine, prompt, **how) for prompt in prompts]
    return [own[0] for own in run_together(engine, [*beside, *requests])[len(beside) :]]


@pytest.mark.parametrize("settings", [{"dtype": "float32"}, {"quantize": "int8"}], ids=str)
def test_the_same_bits_alone_or_in_chunks_among_others(tiny_folder, settings):
    roomy = load_engine(tiny_folder, kv_cache_tokens=1024, **settings)
    alone = [pooled(roomy, [prompt])[0].pooled for prompt in PROMPTS]
    tight = load_engine(tiny_folder, kv_cache_tokens=400, max_step_tokens=23, **settings)
    others = [
        ask(tight, random_ids(5), max_tokens=60, n=4, ignore_eos=True),
        ask(tight, PROMPTS[2], max_tokens=0, score_from=1),
    ]
    for _ in range(2):  # The second time, their blocks are in the prefix cache.
        np.testing.assert_array_equal([one.pooled for one in pooled(tight, PROMPTS, others)], alone)
    assert tight.stats().preemptions


def test_only_the_last_tokens_pooling_uses_the_prefix_cache(tiny_folder):
    engine = load_engine(tiny_folder, kv_cache_tokens=1024)
    first, again = (pooled(engine, PROMPTS[2:3], mode="lasttoken")[0] for _ in range(2))
    np.testing.assert_array_equal(first.pooled, again.pooled)
    assert (again.cached_tokens, pooled(engine, PROMPTS[2:3])[0].cached_tokens) == (80, 0)


def test_a_nan_fails_only_its_own_request(tiny_folder):
    info, (embedding, *rest) = prepare(EngineSettings(model=tiny_folder, kv_cache_tokens=1024))
    embedding.weight[7] = float("nan")
    bad, good = pooled(build_engine(info, [embedding, *rest]), [[1, 7, 2], PROMPTS[1]])
    assert "not finite" in bad.error and np.isfinite(good.pooled).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tensor_parallel", "pipeline_parallel"])
def test_over_two_ranks(tiny_folder, kind):
    trunk = reference(tiny_folder).transformer
    with engine_with_followers(tiny_folder, dtype="float32", **{kind: 2}) as (engine, _):
        found = [one.pooled for one in pooled(engine, PROMPTS)]
    wanted = [weighted_mean(trunk, prompt, normalize=False) for prompt in PROMPTS]
    np.testing.assert_allclose(found, wanted, atol=1e-4)
