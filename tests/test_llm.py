import gc
import math
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from serve_app import LLM, GptjError, RequestError
from tests.support.engines import random_ids, reference, reference_greedy, reference_logits
from tests.support.http import PATIENCE, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def llm(tiny_folder):
    return LLM(tiny_folder, device="cpu")


def reference_scores(folder, ids, start):
    hidden = reference(folder).transformer(torch.tensor([ids])).last_hidden_state[0, start - 1 : -1]
    logprobs = reference(folder).lm_head(hidden).log_softmax(1)
    return logprobs[range(len(logprobs)), ids[start:]].tolist()


def test_outputs_come_in_the_order_of_prompts_and_choices(llm, tiny_folder):
    outputs = llm.generate([random_ids(600), np.array([3, 4])], temperature=0, max_tokens=3, n=2)
    assert [(o.prompt_index, o.index) for o in outputs] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert outputs[3].token_ids == reference_greedy(tiny_folder, [3, 4], 3)
    assert llm.generate([3, 4], temperature=0, max_tokens=3)[0].text == outputs[3].text


def test_a_stream_joins_to_the_whole_in_pieces_of_the_interval(llm):
    options = {"seed": 1, "max_tokens": 10, "ignore_eos": True}
    pieces = list(llm.stream("Hello", stream_interval=4, **options))
    assert [len(piece.token_ids) for piece in pieces] == [4, 4, 2]
    assert "".join(piece.text for piece in pieces) == llm.generate("Hello", **options)[0].text


def test_a_dropped_stream_frees_its_blocks(llm):
    stream = llm.stream("Hello", max_tokens=2000, ignore_eos=True)
    next(stream)
    del stream
    llm.generate("Next", max_tokens=1)
    assert llm._engine.stats().kv_blocks_used == 0


def test_threads_share_the_engine(llm):
    def text(seed):
        return llm.generate("Hello", seed=seed, max_tokens=8)[0].text

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(text, range(8))) == list(map(text, range(8)))


def test_all_logits(llm, tiny_folder):
    (output,) = llm.generate([7, 8, 9], max_tokens=2, logits=True, prompt_logprobs=True, seed=0)
    expected = reference_logits(tiny_folder, [7, 8, 9, *output.token_ids]).numpy()
    np.testing.assert_allclose(output.prompt_logits, expected[:3], atol=1e-4)
    np.testing.assert_allclose(output.logits, expected[2:4], atol=1e-4)
    assert [score.token for score in output.prompt_logprobs] == [8, 9]


def test_candidates_compute_their_shared_context_once(llm, tiny_folder):
    context = random_ids(161, seed=3)
    texts = [reference_greedy(tiny_folder, context, 2), [1, 2, 3], [4]]
    before = llm._engine.stats().cached_tokens
    scores = llm.score(texts, context)
    assert llm._engine.stats().cached_tokens - before == 2 * 160
    assert [score.is_greedy for score in scores] == [True, False, False]
    for text, score in zip(texts, scores, strict=True):
        wanted = reference_scores(tiny_folder, context + text, 161)
        assert score.token_logprobs == pytest.approx(wanted, abs=1e-4)
        assert score.perplexity == pytest.approx(math.exp(-np.mean(wanted)), rel=1e-3)


def test_a_text_beyond_the_context_is_scored_once_in_strides(llm, tiny_folder):
    ids = [50256, *random_ids(2099)]
    (score,) = llm.score(ids[1:])
    assert len(score.tokens) == len(score.token_logprobs) == 2099
    assert score.token_logprobs[:9] == pytest.approx(
        reference_scores(tiny_folder, ids[:10], 1), abs=1e-4
    )
    assert score.token_logprobs[2047:] == pytest.approx(
        reference_scores(tiny_folder, ids[52:], 2048 - 52), abs=1e-3
    )


def test_a_bad_prompt_is_refused_before_any_work(llm):
    steps = llm._engine.stats().steps
    with pytest.raises(RequestError, match="must be text or token ids, not NoneType"):
        llm.generate(["fine", None])
    assert llm._engine.stats().steps == steps


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dtyp": "float32"}, "dtyp: is not a setting; did you mean dtype"),
        ({"dtype": "int4"}, "dtype: must be 'auto'"),
        ({"kv_cache_tokens": 10**12, "device": "cpu"}, "too little memory"),
        ({"tensor_parallel": 2}, "need Ray"),
        ({"attention_window": 4096}, "attention_window: must be at most 2048"),
    ],
)
def test_bad_settings(tiny_folder, settings, message):
    with pytest.raises(GptjError, match=message):
        LLM(tiny_folder, **settings)


def test_it_runs_without_ray_or_fastapi(tiny_folder):
    script = (
        "import sys; sys.modules.update(ray=None, fastapi=None);"
        "from serve_app import LLM; print(len(LLM(sys.argv[1]).generate('Hi', n=3)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tiny_folder], text=True) == "3\n"


def test_the_engines_thread_ends_with_the_model(tiny_folder):
    before = set(threading.enumerate())
    llm = LLM(tiny_folder, kv_cache_tokens=64)
    [thread] = [one for one in set(threading.enumerate()) - before if one.name == "engine"]
    del llm
    assert not thread.is_alive()


def test_deleting_the_model_frees_its_cache_without_the_garbage_collector(tiny_folder):
    llm = LLM(tiny_folder, kv_cache_tokens=64)
    llm.generate("Hello", max_tokens=2)
    cache = weakref.ref(llm._engine.runner.kv)
    gc.disable()
    try:
        del llm
        assert cache() is None
    finally:
        gc.enable()


def test_a_forked_process_is_told_what_to_do_and_its_parent_goes_on(tiny_folder):
    script = """
import multiprocessing, sys
from serve_app import LLM, GptjError

def ask(_):
    try:
        return len(llm.generate("Hi", max_tokens=2, ignore_eos=True)[0].token_ids)
    except GptjError as error:
        return str(error)

llm = LLM(sys.argv[1], kv_cache_tokens=64)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(*pool.map(ask, [0]), ask(0), sep="\\n")
"""
    command = [sys.executable, "-c", script, tiny_folder]
    child, parent = subprocess.check_output(command, text=True, timeout=120).splitlines()
    assert "Load the model in the process that uses it" in child and parent == "2"


def test_a_program_may_exit_in_the_middle_of_a_stream(tiny_folder):
    script = (
        "import sys; from serve_app import LLM;"
        "stream = LLM(sys.argv[1]).stream('Hi', max_tokens=2000, ignore_eos=True); next(stream)"
    )
    done = subprocess.run([sys.executable, "-c", script, tiny_folder], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_ctrl_c_while_a_model_loads_leaves_no_thread_behind(narrow_folder, request):
    # A shell starts its background jobs with SIGINT ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    before = set(threading.enumerate())

    def interrupt_once_loading():
        wait_until(lambda: any(one.name == "engine" for one in set(threading.enumerate()) - before))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        sent = pool.submit(interrupt_once_loading)
        with LLM(narrow_folder):
            sent.result()  # If loading wins the race, the interrupt lands here.
            time.sleep(PATIENCE)
    assert not any(one.name == "engine" for one in set(threading.enumerate()) - before)
