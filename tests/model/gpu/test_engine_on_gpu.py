"""The whole engine on a GPU, against transformers, PEFT and the CPU."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from serve_app import LLM
from serve_app.model.gpu.graphs import DecodeGraphs
from serve_app.protocol.chain import Chain
from serve_app.protocol.options import Options
from tests.support import heads
from tests.support.adapters import listed, peft_greedy, save_kinds
from tests.support.drafts import gpt_neo_folder, guesses_of
from tests.support.engines import (
    STORY,
    ask,
    choices,
    drain,
    load_engine,
    reference,
    reference_generate,
    reference_greedy,
    reference_logits,
    run,
    run_together,
)
from tests.support.gpu import shorten_start
from tests.support.taps import assert_same_insides, looking_inside

pytest.importorskip("triton")
pytestmark = [pytest.mark.gpu, pytest.mark.slow]

TOKENS = [byte - 33 for byte in STORY.replace(" ", "_").encode()]
"""The story's token ids in the models that have a token for each byte."""
END = 256
PATHS = {
    "graphs": "Triton kernels, CUDA graphs up to 8 tokens, sampling in one kernel",
    "kernels": "Triton kernels, sampling in one kernel",
    "plain": "plain torch",
}


@pytest.fixture
def start(monkeypatch, narrow_folder):
    shorten_start(monkeypatch, buckets=(1, 2, 4, 8))

    def start(folder=narrow_folder, gpu_path="graphs", **settings):
        settings = {"device": "cuda", "kv_cache_tokens": 1024, "gpu_path": gpu_path} | settings
        engine = load_engine(folder, **settings)
        assert engine.describe().endswith(PATHS[gpu_path])
        return engine

    return start


@pytest.fixture(scope="module")
def on_the_cpu(narrow_folder):
    return load_engine(narrow_folder, speculate=0)


@contextmanager
def replays():
    """Yield a list of the graph variants replayed inside the block, and assert that there is
    one.
    """
    variants, replay = [], DecodeGraphs.replay
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            DecodeGraphs, "replay", lambda self, x: variants.append(self.loaded) or replay(self, x)
        )
        yield variants
    assert variants


def reference_beams(folder, prompt, count, width):
    options = {"num_beams": width, "num_return_sequences": width, "min_new_tokens": count}
    beams = reference_generate(folder, prompt, max_new_tokens=count, **options)
    return beams[:, len(prompt) :].tolist()


def test_tokens_are_transformers_tokens_with_drafts_and_mixed_lengths(start, offline_folder):
    """The model has GPT-J-6B's head size."""
    engine = start(offline_folder)
    prompts = [TOKENS[:length] for length in (1, 17, 18, 90)]
    with replays():
        found = run_together(
            engine, [ask(engine, p, max_tokens=24, temperature=0) for p in prompts]
        )
    for prompt, (choice,) in zip(prompts, found, strict=True):
        assert choice.token_ids == reference_greedy(offline_folder, prompt, 24)
    assert engine.stats().drafted_tokens


def test_right_and_wrong_drafts_leave_the_text_as_it_is(engine, on_the_cpu):
    options = {"max_tokens": 30, "seed": 1, "temperature": 1000, "allowed_token_ids": [5, 6]}
    before = engine.stats()
    with replays():
        (found,) = run(engine, [5, 6] * 4, **options)
    assert found.token_ids == run(on_the_cpu, [5, 6] * 4, **options)[0].token_ids
    after = engine.stats()
    accepted = after.accepted_tokens - before.accepted_tokens
    assert 0 < accepted < after.drafted_tokens - before.drafted_tokens


@pytest.mark.parametrize("gpu_path", PATHS)
def test_beams_of_two_widths_beside_a_greedy_request(start, narrow_folder, gpu_path):
    """The prompts end inside a block, and the beams grow across the next boundary."""
    engine = start(gpu_path=gpu_path)
    long, short, other = TOKENS[:39], TOKENS[50:52], TOKENS[60:63]
    options = {"max_tokens": 14, "min_tokens": 14}
    requests = [
        ask(engine, long, num_beams=4, n=4, **options),
        ask(engine, other, max_tokens=14, temperature=0),
        ask(engine, short, num_beams=2, n=2, **options),
    ]
    wide, (greedy,), narrow = run_together(engine, requests)
    assert [beam.token_ids for beam in wide] == reference_beams(narrow_folder, long, 14, 4)
    assert [beam.token_ids for beam in narrow] == reference_beams(narrow_folder, short, 14, 2)
    assert greedy.token_ids == reference_greedy(narrow_folder, other, 14)


@pytest.mark.parametrize(
    "options",
    [
        {"n": 3, "seed": 1, "top_p": 0.8, "logprobs": 2},
        {"n": 2, "best_of": 3, "seed": 2, "top_k": 9, "typical_p": 0.7},
        {"seed": 3, "repetition_penalty": 1.5, "frequency_penalty": 0.5, "bad_words": ["ab"]},
        {"seed": 4, "attention_window": 16, "n": 2},
        {"seed": 5, "prefix_lm": True, "n": 2},
        {"num_beams": 3, "n": 3, "logit_bias": {END: 6}, "logprobs": 1},
        {"num_beams": 3, "n": 3, "stop": list("aeiou"), "allowed_token_ids": list(range(64, 90))},
        {"num_beams": 2, "attention_window": 16},
        {"num_beams": 3, "n": 2, "structured_outputs": {"choice": ["yes", "yet"]}},
    ],
    ids=json.dumps,
)
def test_each_way_to_decode_gives_the_cpus_text_and_scores(engine, on_the_cpu, options):
    with replays():
        found = run(engine, TOKENS[100:129], max_tokens=8, **options)
    expected = run(on_the_cpu, TOKENS[100:129], max_tokens=8, **options)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.token_ids, ours.finish_reason) == (theirs.token_ids, theirs.finish_reason)
        logprobs = [score.logprob for score in theirs.scores]
        assert [score.logprob for score in ours.scores] == pytest.approx(logprobs, abs=1e-3)


def test_kobolds_samplers_give_the_cpus_text(engine, on_the_cpu):
    stages = {
        "repetition_penalty": 1.3,
        "top_a": 0.1,
        "tfs": 0.9,
        "top_k": 50,
        "top_p": 0.9,
        "mirostat": 1,
    }
    options, texts = Options(max_tokens=6, seed=0, logprobs=0), []
    for one in (engine, on_the_cpu):
        request = one.processor.request(TOKENS[:3], options, chain=Chain(stages=stages))
        texts.append(run_together(one, [request])[0][0].token_ids)
    assert texts[0] == texts[1]


def test_a_schema_is_followed(engine):
    field = {"ok": {"type": "boolean"}}
    schema = {"type": "object", "properties": field, "required": ["ok"]}
    schema |= {"additionalProperties": False}
    with replays():
        (found,) = run(engine, TOKENS[:3], max_tokens=40, structured_outputs={"json": schema})
    assert json.loads(found.text) in ({"ok": True}, {"ok": False})


def test_choices_read_their_prompt_together_in_a_graph(engine):
    with replays() as variants:
        run(engine, TOKENS[:20], max_tokens=2, n=2, seed=0)
    assert [variant.prefixes for variant in variants[-2:]] == [True, True]


def test_scores_and_logits_of_a_prompt_in_chunks_are_transformers(start, narrow_folder):
    engine, prompt = start(max_step_tokens=20), TOKENS[:45]
    options = {"max_tokens": 3, "logprobs": 2, "score_from": 1, "return_logits": True}
    (found,) = run(engine, prompt, ignore_eos=True, **options)
    logits = reference_logits(narrow_folder, prompt + found.token_ids)
    np.testing.assert_allclose(found.prompt_logits, logits[:45], atol=1e-3)
    np.testing.assert_allclose(found.logits, logits[44:-1], atol=1e-3)
    expected = logits.log_softmax(1)[range(47), (prompt + found.token_ids)[1:]].tolist()
    scores = [score.logprob for score in found.prompt_scores + found.scores]
    assert scores == pytest.approx(expected, abs=1e-3)


def test_steering_states_and_cached_scores_are_the_cpus(engine, on_the_cpu):
    with replays() as variants:
        found, expected = (
            run_together(one, looking_inside(one, TOKENS[130:135], layers=2, width=32))
            for one in (engine, on_the_cpu)
        )
    assert_same_insides(found, expected, atol=1e-3)
    assert sum(variant.taps for variant in variants) >= 3


def test_steps_that_look_inside_wait_once(card, engine):
    """The first round captures the graphs with taps, which does wait."""
    for prompt in (TOKENS[140:142], TOKENS[150:152]):
        for request in looking_inside(engine, prompt, layers=2, width=32):
            engine.add(request)
        waits = [card.waits]
        while engine.busy:
            engine.step()
            waits.append(card.waits)
    assert np.diff(waits).max() == 1


def test_a_soft_prompt_is_read_as_embeddings(start, narrow_folder, tmp_path):
    embeddings = reference(narrow_folder).get_input_embeddings().weight[TOKENS[:5]]
    np.save(tmp_path / "soft.npy", embeddings.numpy())
    engine = start(soft_prompts=[str(tmp_path / "soft.npy")])
    with replays():
        (found,) = run(engine, TOKENS[5:8], soft_prompt="soft", max_tokens=5, temperature=0)
    assert found.token_ids == reference_greedy(narrow_folder, TOKENS[:8], 5)


@pytest.mark.parametrize("branching", [{"num_beams": 2}, {"seed": 1}], ids=["beams", "choices"])
def test_a_preempted_request_goes_on_as_it_would_have(start, on_the_cpu, branching):
    """Of the seven blocks, the second request has five when the first needs its third."""
    engine = start(kv_cache_tokens=112, max_step_tokens=32, speculate=0)
    asks = [
        {"prompt": TOKENS[:10], "max_tokens": 30, "min_tokens": 30, "seed": 0},
        {"prompt": TOKENS[20:38], "max_tokens": 30, "min_tokens": 30, "n": 2} | branching,
    ]
    with replays():
        found = run_together(engine, [ask(engine, **given) for given in asks])
    assert engine.stats().preemptions
    for given, own in zip(asks, found, strict=True):
        assert [one.token_ids for one in own] == [one.token_ids for one in run(on_the_cpu, **given)]


@pytest.mark.parametrize("gpu_path", ["graphs", "plain"])
def test_adapters_of_several_ranks_beside_the_base(start, narrow_folder, tmp_path, gpu_path):
    pytest.importorskip("peft")
    models = save_kinds(reference(narrow_folder), tmp_path)
    engine = start(adapters=listed(tmp_path), max_loaded_adapters=2, gpu_path=gpu_path)
    requests = [ask(engine, [5, 6], adapter=name, max_tokens=3, temperature=0) for name in models]
    found = [choice.token_ids for (choice,) in run_together(engine, requests)]
    assert found == [peft_greedy(model, [5, 6], 3) for model in models.values()]
    assert len(set(map(tuple, found))) > 2


@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 0.9, "logprobs": 2},
        {"num_beams": 2},
        {"score_from": 1, "return_logits": True},
        {"typical_p": 0.5, "repetition_penalty": 1.2, "allowed_token_ids": [1, 2, 3]},
    ],
    ids=json.dumps,
)
def test_no_step_waits_for_the_whole_stream(engine, options):
    engine.add(ask(engine, TOKENS[:5], max_tokens=4, min_tokens=4, **options))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            drain(engine)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert [one for one in caught if "called a synchronizing" in str(one.message)] == []


@pytest.mark.warns
def test_running_out_of_memory_fails_one_step_and_no_more(engine, caplog):
    (before,) = run(engine, TOKENS[:9], max_tokens=4, temperature=0)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-9)
    try:
        failed = run_together(
            engine, [ask(engine, TOKENS[n:][:250], max_tokens=1, score_from=1) for n in range(4)]
        )
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert all("out of memory" in choice.error for (choice,) in failed)
    assert "Out of memory in a step" in caplog.text
    assert run(engine, TOKENS[:9], max_tokens=4, temperature=0)[0].token_ids == before.token_ids


@pytest.mark.warns
def test_running_out_at_any_allocation_leaks_nothing_and_spoils_no_later_text(
    card, engine, monkeypatch
):
    asks = [{"num_beams": 2}, {"seed": 0, "logprobs": 1, "score_from": 1}]
    asks = [{"prompt": TOKENS[:2], "max_tokens": 3, "min_tokens": 3} | given for given in asks]
    allocate, made, fatal = card.allocate, 0, None

    def counted(storage):
        nonlocal made
        made += 1
        if made == fatal:
            raise torch.OutOfMemoryError
        allocate(storage)

    def outcomes():
        requests = [ask(engine, **given) for given in asks]
        for request in requests:
            engine.add(request)
        events = drain(engine)  # This also checks that every block came back.
        return [own.error or own.token_ids for one in requests for own in choices(events, one)]

    monkeypatch.setattr(card, "allocate", counted)
    expected, failures = outcomes(), 0
    for fatal in range(1, made, made // 24):  # noqa: B007  `counted` reads it.
        made = 0
        for found, right in zip(outcomes(), expected, strict=True):
            assert found == right or "out of memory" in found
            failures += found != right
    fatal = None
    assert outcomes() == expected and failures >= 24


def test_llm_replays_its_graphs_for_any_calling_thread(start, narrow_folder):
    llm = LLM(narrow_folder, kv_cache_tokens=256)
    assert llm._engine.describe().endswith(PATHS["graphs"])
    with replays(), ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(llm.generate, [5, 6], max_tokens=8, temperature=0) for _ in range(2)]
        found = [call.result()[0].token_ids for call in calls]
    assert found == [reference_greedy(narrow_folder, [5, 6], 8)] * 2


def test_a_draft_model_saves_steps_and_changes_no_token(start, on_the_cpu, narrow_folder):
    engine = start(draft_model=str(narrow_folder))
    assert "CUDA graphs" in engine.draft_model.runner.describe()
    options = {"temperature": 1.0, "seed": 1, "max_tokens": 14, "ignore_eos": True}
    with replays():
        (found,) = run(engine, TOKENS[:6], **options)
    assert found.token_ids == run(on_the_cpu, TOKENS[:6], **options)[0].token_ids
    assert engine.stats().accepted_tokens >= 5


@pytest.mark.parametrize("path", ["graphs", "plain"])
def test_gpt_neo_as_a_draft_has_transformers_logits(start, narrow_folder, tmp_path, path):
    from transformers import GPTNeoForCausalLM

    engine = start(gpu_path=path, draft_model=str(gpt_neo_folder(tmp_path, narrow_folder)))
    assert ("CUDA graphs" in engine.draft_model.runner.describe()) == (path == "graphs")
    guess, logits = guesses_of(engine, TOKENS[:19], 3)
    with torch.no_grad():
        model = GPTNeoForCausalLM.from_pretrained(tmp_path)
        expected = model(torch.tensor([TOKENS[:19] + guess[:-1]])).logits[0, -3:]
    torch.testing.assert_close(logits.log_softmax(1), expected.log_softmax(1), atol=0.03, rtol=0)


def test_a_model_with_no_lm_head_pools_through_graphs_and_in_chunks(
    monkeypatch, narrow_folder, tmp_path
):
    trunk = heads.classifier(narrow_folder, tmp_path).transformer
    shorten_start(monkeypatch, buckets=(1, 2, 4, 8))
    engine = load_engine(tmp_path, device="cuda", kv_cache_tokens=1024, max_step_tokens=16)
    assert engine.describe().endswith("Triton kernels, CUDA graphs up to 8 tokens")
    prompts = [TOKENS[:3], TOKENS[3:40]]
    make = engine.processor.maker(Options(max_tokens=0), pooling="weightedmean")
    with replays():
        found = [own[0].pooled for own in run_together(engine, list(map(make, prompts)))]
    wanted = [heads.weighted_mean(trunk, prompt, normalize=False) for prompt in prompts]
    np.testing.assert_allclose(found, wanted, atol=1e-4)
