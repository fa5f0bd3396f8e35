"""A model and its draft model on their way through the object store to a replica.

The last test stops the shared server.
"""

import os
import shutil
import signal

import pytest

from benchmarks.harness.server import PATIENCE, wait_for
from tests.serving.calls import complete
from tests.serving.quiet import quiet_server
from tests.support.drafts import gpt_neo_folder
from tests.support.engines import random_ids, reference_greedy

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def model(tiny_folder, tmp_path_factory):
    return shutil.copytree(tiny_folder, tmp_path_factory.mktemp("weights") / "model")


@pytest.fixture(scope="module")
def server(model):
    draft = gpt_neo_folder(model.with_name("draft"), model, vocab_size=50257)
    env = {"GPTJ_MODEL": str(model)}
    with quiet_server(cwd=model.parent, env=env, draft_model=draft.name) as running:
        yield running


def test_a_server_drafts_and_gives_transformers_text(server, tiny_folder):
    prompt = random_ids(20)
    [(_, tokens)] = complete(server, prompt, temperature=0, max_tokens=20)
    assert tokens == reference_greedy(tiny_folder, prompt, 20)
    assert "drafts by draft" in server.log()
    assert "Traceback" not in server.log()


def test_a_restarted_owner_does_not_serve_other_weights_under_the_old_name(server, model):
    options = {"temperature": 0, "max_tokens": 8}
    expected, path = complete(server, **options), model / "model.safetensors"
    weights = path.read_bytes()
    path.write_bytes(weights[:-2_000_000] + bytes(2_000_000))
    for process in (*server.processes("ray::WeightOwner"), *server.replicas()):
        process.kill()
    refusal = "the model's files changed after this application was deployed"
    wait_for(lambda: refusal in server.log(), "the refusal")
    path.write_bytes(weights)
    wait_for(server.healthy, "a replica")
    assert complete(server, **options) == expected


def test_ctrl_c_leaves_no_process(server):
    tracebacks = server.log().count("Traceback")  # Of the replicas that were refused weights.
    os.killpg(server.process.pid, signal.SIGINT)  # A terminal signals the whole process group.
    assert server.process.wait(PATIENCE) == 0
    assert not server.processes()
    assert server.log().count("Traceback") == tracebacks
