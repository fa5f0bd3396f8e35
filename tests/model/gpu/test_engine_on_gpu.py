"""The whole engine over the GPU executor, against transformers."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from serve_app import LLM
from serve_app.loading import build_engine, prepare
from serve_app.model.gpu import gpu_executor
from serve_app.settings.engine import EngineSettings
from tests.support.adapters import listed, peft_greedy, save_kinds
from tests.support.engines import (
    STORY,
    ask,
    drain,
    load_engine,
    random_ids,
    reference,
    reference_greedy,
    run,
    run_together,
)
from tests.support.gpu import best_gpu

pytest.importorskip("triton")


@pytest.mark.slow
def test_graphs_serve_beams_beside_a_greedy_request(tiny_folder):
    settings = EngineSettings(model=str(tiny_folder), max_step_tokens=16, speculate=0)
    card, parts = prepare(settings)
    executor = gpu_executor(card.config, parts, torch.float32, settings, gpu=best_gpu())
    engine, plain, beams = build_engine(card, (), executor), random_ids(3), random_ids(2, seed=1)
    options = {"max_tokens": 3, "temperature": 0}
    (greedy,), (beam,) = run_together(
        engine, [ask(engine, plain, **options), ask(engine, beams, num_beams=2, **options)]
    )
    assert "CUDA graphs" in engine.describe()
    assert greedy.token_ids == reference_greedy(tiny_folder, plain, 3)
    assert beam.token_ids == reference_greedy(tiny_folder, beams, 3, num_beams=2)


@pytest.fixture(scope="module")
def engine(offline_folder):
    return load_engine(offline_folder, device="cuda", dtype="float32", kv_cache_tokens=4096)


@pytest.mark.gpu
def test_tokens_are_transformers_tokens_with_drafts_and_mixed_lengths(engine, offline_folder):
    assert "Triton kernels, CUDA graphs" in engine.describe()
    assert "sampling in one kernel" in engine.describe()
    story = engine.intake.tokenizer.encode(STORY * 3)
    prompts = [story[:length] for length in (1, 17, 18, 90, 400)]
    requests = [ask(engine, prompt, max_tokens=96, temperature=0) for prompt in prompts]
    for prompt, (choice,) in zip(prompts, run_together(engine, requests), strict=True):
        assert choice.token_ids == reference_greedy(offline_folder, prompt, 96)
    assert engine.stats().accepted_tokens


@pytest.mark.gpu
def test_a_decode_step_never_waits_for_the_whole_stream(engine):
    request = ask(engine, STORY, max_tokens=50, top_p=0.9, logprobs=2, ignore_eos=True)
    engine.add(request)
    engine.step()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            engine.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
        engine.abort(request.id)
        drain(engine)
    assert sum("synchroniz" in str(warning.message) for warning in caught) == 0


@pytest.mark.gpu
def test_running_out_of_memory_fails_one_step_and_no_more(engine):
    (before,) = run(engine, STORY, max_tokens=4, temperature=0)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        (failed,) = run(engine, STORY * 5, max_tokens=1, score_from=1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "out of memory" in failed.error
    assert run(engine, STORY, max_tokens=4, temperature=0)[0].token_ids == before.token_ids


@pytest.mark.gpu
def test_llm_replays_its_graphs_for_any_calling_thread(engine, offline_folder):
    llm = LLM(offline_folder, dtype="float32", kv_cache_tokens=4096)
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(llm.generate, STORY, max_tokens=8, temperature=0) for _ in range(2)]
    (expected,) = run(engine, STORY, max_tokens=8, temperature=0)
    assert [call.result()[0].token_ids for call in calls] == [expected.token_ids] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "device",
    [
        pytest.param("any", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="the same")),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def test_graphs_serve_adapters_of_several_ranks_beside_the_base(offline_folder, tmp_path, device):
    pytest.importorskip("peft")
    models = save_kinds(reference(offline_folder), tmp_path)
    given = {"adapters": listed(tmp_path), "max_loaded_adapters": 2, "speculate": 0}
    card, parts = prepare(EngineSettings(model=offline_folder, max_step_tokens=16, **given))
    executor = gpu_executor(card.config, parts, torch.float32, card.settings, gpu=best_gpu())
    engine = build_engine(card, (), executor)
    requests = [ask(engine, [5, 6], adapter=name, max_tokens=3, temperature=0) for name in models]
    found = [choice.token_ids for (choice,) in run_together(engine, requests)]
    assert "CUDA graphs" in engine.describe()
    assert found == [peft_greedy(model, [5, 6], 3) for model in models.values()]
    assert len(set(map(tuple, found))) > 2
