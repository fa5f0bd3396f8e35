"""`serve run serve_app:app` on a real GPU if the machine has one, or else on the simulated GPU."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tokenizers import Tokenizer

from benchmarks.harness.server import running_server, wait_for
from tests.serving.calls import Stream, complete
from tests.support.engines import reference_generate, reference_greedy
from tests.support.gpu import on_this_card

pytest.importorskip("triton")
pytestmark = pytest.mark.ray

PROMPTS = [[5], list(range(40, 49)), list(range(60, 81))]


@pytest.fixture(scope="module")
def folder(request):
    """The checkpoint. GPU_TEST_MODEL=trained selects pythia-70m, which is slow on the simulated
    GPU.
    """
    return request.getfixturevalue(f"{os.environ.get('GPU_TEST_MODEL', 'narrow')}_folder")


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    """A server that starts after `gptj tune` has run."""
    env = on_this_card(tmp_path_factory.mktemp("cache"))
    tune = [sys.executable, "-m", "serve_app", "tune", "--model", folder]
    subprocess.run(tune, env=os.environ | env, check=True)
    # No device is named: the launcher must find the GPU. Small steps mean few graphs to check.
    settings = {"model": folder, "max_step_tokens": 16, "kv_cache_tokens": 1024}
    with running_server(env=env, **settings) as running:
        yield running


def assert_on_the_fast_path(server, replicas):
    wait_for(lambda: server.log().count("Replica ready") >= replicas, "the log line", timeout=30)
    ready = re.findall("Replica ready.*", server.log())
    assert len(ready) == replicas
    for line in ready:
        assert "float32, cuda)" in line
        assert "Triton kernels tuned for this GPU, CUDA graphs up to 16 tokens" in line
        assert "sampling in one kernel" in line
    assert "failed their check" not in server.log() and "failed its check" not in server.log()


def test_the_replica_takes_the_gpu_and_the_weights_from_the_object_store(server):
    assert_on_the_fast_path(server, replicas=1)
    assert re.search("Preparing .* parts", server.log()) and server.processes("ray::WeightOwner")
    [replica] = server.replicas()
    assert any("plasma" in mapped.path for mapped in replica.memory_maps())


def test_concurrent_requests_get_transformers_greedy_text(server, folder):
    options = {"max_tokens": 8, "temperature": 0}
    with ThreadPoolExecutor() as pool:
        beams = pool.submit(complete, server, PROMPTS[2], num_beams=2, **options)
        answers = list(pool.map(lambda prompt: complete(server, prompt, **options), PROMPTS))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for prompt, [(text, tokens)] in zip(PROMPTS, answers, strict=True):
        assert tokens == reference_greedy(folder, prompt, 8)
        # A character that the last token leaves unfinished is held back.
        assert text.rstrip("\ufffd") == tokenizer.decode(tokens).rstrip("\ufffd")
    searched = reference_generate(folder, PROMPTS[2], max_new_tokens=8, num_beams=2)
    assert beams.result()[0][1] == searched[0, -8:].tolist()


def test_a_killed_replicas_stream_resumes(server, folder):
    [victim] = server.replicas()
    # A real GPU needs a longer generation, or it would finish before the replica is killed.
    count = 240 if torch.cuda.is_available() else 30
    stream = Stream(server, PROMPTS[1], max_tokens=count, temperature=0)
    victim.kill()
    [(_, tokens)] = stream.finish()
    assert tokens == reference_greedy(folder, PROMPTS[1], count)
    wait_for(lambda: server.metrics().get("resumes_total") == 1, "the metric", pause=1)
    assert_on_the_fast_path(server, replicas=2)
