"""An int8 cache under every use of blocks, against a float32 one."""

import numpy as np
import pytest

from tests.support.engines import STORY, ask, load_engine, run, run_together


@pytest.fixture(scope="module")
def exact(offline_folder):
    return load_engine(offline_folder, speculate=0)


@pytest.fixture(scope="module")
def small(offline_folder):
    return load_engine(offline_folder, kv_dtype="int8", kv_cache_tokens=1024)


def test_it_takes_half_of_a_16_bit_caches_memory(small):
    assert small.runner.kv.nbytes / small.runner.kv.shape[2] / 16 == 2 * 2 * (512 + 8)


@pytest.mark.parametrize("options", [{}, {"attention_window": 32}, {"prefix_lm": True}], ids=str)
def test_logits_stay_close(exact, small, options):
    options |= {"max_tokens": 20, "logit_bias": {7: 100}, "return_logits": True}
    (found,), (expected,) = (run(engine, STORY, **options) for engine in (small, exact))
    assert 0 < np.abs(found.logits - expected.logits).max() < 0.01 * np.abs(expected.logits).max()


def test_a_beams_score_is_that_of_its_own_tokens(small):
    """It would not be if a copied block left its scales behind."""
    prompt = small.processor.tokenizer.encode(STORY[:21])
    for beam in run(small, prompt, num_beams=4, n=4, max_tokens=24, temperature=0):
        (scored,) = run(small, prompt + beam.token_ids, max_tokens=0, score_from=len(prompt))
        mean = np.mean([score.logprob for score in scored.prompt_scores])
        assert beam.beam_score == pytest.approx(mean, abs=5e-3)


@pytest.mark.slow
def test_reuse_drafts_and_preemption_change_no_token(offline_folder, small):
    alone = load_engine(offline_folder, kv_dtype="int8", speculate=0)
    prompts = [STORY[: 100 + 9 * n] for n in range(8)]
    options = {"max_tokens": 150, "temperature": 0, "ignore_eos": True}
    found = run_together(small, [ask(small, prompt, **options) for prompt in prompts])
    assert [one.token_ids for (one,) in found] == [
        run(alone, prompt, **options)[0].token_ids for prompt in prompts
    ]
    stats = small.stats()
    assert stats.accepted_tokens and stats.cached_tokens and stats.preemptions
