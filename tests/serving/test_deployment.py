"""Plain `serve run serve_app:app` on trained weights. The last test stops the shared server."""

import ipaddress
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import openai
import psutil
import pytest
import requests

from benchmarks.harness.server import running_server, wait_for
from serve_app import Client
from tests.serving.calls import Stream, assert_keeps_running, complete, post
from tests.support.engines import reference, reference_logits
from tests.support.hooks import hooked, random_vectors
from tests.support.http import ENDLESS, Api

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def server(trained_folder):
    with running_server(model=trained_folder, dtype="float32") as running:
        yield running


@pytest.fixture(scope="module")
def sdk(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def model(sdk):
    [listed] = sdk.models.list()
    return listed.id


def test_concurrent_greedy_text_equals_transformers(server, trained_folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(trained_folder)
    model = reference(trained_folder)
    prompts = ["The capital of France is", "def fibonacci(n):", "It was a dark night. " * 30]
    with ThreadPoolExecutor() as pool:
        answers = pool.map(lambda p: complete(server, p, temperature=0, max_tokens=12), prompts)
    for prompt, [(_, tokens)] in zip(prompts, answers, strict=True):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        expected = model.generate(ids, do_sample=False, max_new_tokens=12, eos_token_id=None)
        assert tokens == expected[0, ids.shape[1] :].tolist()


def test_the_start_shows_progress_and_names_the_model(server, trained_folder):
    log = server.log()
    assert log.index(f"to serve {trained_folder} (70M") < log.index("Preparing")
    for verb, done in product(("Preparing", "Loading"), (0, 8)):
        assert log.count(f"{verb} {trained_folder}: {done}/8 parts") == 1
    assert not re.search("WARNING|Warning|Connecting to existing|blocking ray.get", log), log
    assert f"Serving {trained_folder} (70M parameters, float32, cpu) at {server.url}" in log
    assert "Chat uses the plain dialogue, as the checkpoint has no template" in log
    assert "Traceback" not in log
    assert "Warning: listening" not in log


def test_a_short_request_overtakes_a_long_one_and_a_hang_up_frees_the_engine(server):
    long = Stream(server, max_tokens=2000, n=4, seed=1, headers={"x-request-id": "the-long-one"})
    assert len(complete(server, max_tokens=3)[0][1]) == 3
    assert "id=the-long-one" not in server.log()
    wait_for(lambda: server.metrics().get("kv_blocks_used"), "the long request's blocks", pause=1)
    long.reply.close()
    wait_for(lambda: "499 id=the-long-one" in server.log(), "the hang-up")

    def idle():
        metrics = server.metrics()
        names = ("running", "waiting", "kv_blocks_used", "prompts_in_flight")
        return all(metrics.get(name) == 0 for name in names) and metrics

    assert wait_for(idle, "an idle engine", pause=1)["generated_tokens_total"] < 4 * 2000


def test_a_request_gets_one_log_line_with_its_id_and_without_its_text(server):
    reply = post(server, "A private matter", max_tokens=2)
    request_id = reply.headers["x-request-id"]
    wait_for(lambda: request_id in server.log(), "the log line")
    [line] = [line for line in server.log().splitlines() if request_id in line]
    assert "prompt_tokens=3" in line and "new_tokens=2" in line and "total_ms=" in line
    assert "private matter" not in server.log()


def test_prometheus_metrics(server):
    prompt = list(range(1000, 1100))
    for _ in range(2):
        complete(server, prompt, max_tokens=4)

    def counted():
        metrics = server.metrics()
        return metrics.get("cached_tokens_total", 0) >= 96 and "kv_blocks" in metrics and metrics

    metrics = wait_for(counted, "the metrics", pause=1)
    assert metrics["prompt_tokens_total"] >= 200
    assert metrics["generated_tokens_total"] >= 8
    assert metrics["first_token_seconds_count"] >= 2 and metrics["first_token_seconds_sum"] > 0
    assert metrics["token_seconds_count"] >= 2 and metrics["token_seconds_sum"] > 0
    assert metrics["kv_blocks"] >= 128
    assert {"waiting", "running", "batch_size", "outstanding_tokens"} <= metrics.keys()


def test_a_local_ray_stays_on_loopback(server):
    addresses = {
        ipaddress.ip_address(end.ip.removeprefix("::ffff:"))
        for process in server.processes()
        for connection in process.net_connections()
        for end in (connection.laddr, connection.raddr)
        if end
    }
    assert addresses and all(address.is_loopback for address in addresses)
    assert not server.processes("dashboard.py"), "it would ask the cloud metadata addresses"


def test_rays_agent_does_not_fill_its_log_for_lack_of_a_dashboard(server):
    log = Path(server.env["RAY_TMPDIR"], "ray/session_latest/logs/dashboard_agent.log")
    assert "Traceback" not in log.read_text()


def test_other_programs_have_no_priority_over_the_server(server):
    assert {process.nice() for process in server.processes()} == {psutil.Process().nice()}


def test_only_replicas_load_torch(server):
    def loads_torch(process: psutil.Process):
        return any("libtorch" in region.path for region in process.memory_maps())

    assert list(filter(loads_torch, server.processes())) == server.replicas()


def test_prompt_logprobs_come_back_from_the_replica(sdk, model, trained_folder):
    ids = [510, 4495, 273, 1495, 310]
    reply = sdk.completions.create(model=model, prompt=[ids], max_tokens=0, echo=True, logprobs=2)
    _, *found = reply.choices[0].logprobs.token_logprobs
    rows = reference_logits(trained_folder, ids).log_softmax(-1)
    assert found == pytest.approx(rows[range(len(ids) - 1), ids[1:]].tolist(), abs=0.01)


def test_a_server_for_this_machine_alone_offers_internals(server, trained_folder):
    ids, change = [510, 4495, 273], [{"layer": 2, "add": random_vectors(512), "positions": [1]}]
    with Client(server.url) as client:
        [found] = client.hidden_states(ids, [3], interventions=change)
    assert found == pytest.approx(
        hooked(trained_folder, ids, change)[0][3:4, -1:].numpy(), abs=0.01
    )


def test_more_embeddings_than_the_ingress_admits_at_once(sdk, model):
    vectors = sdk.embeddings.create(model=model, input=["A cat"] * 600).data
    assert len(vectors) == 600 and vectors[0].embedding == vectors[-1].embedding


def test_a_refused_stream_has_an_error_status(sdk, model):
    with pytest.raises(openai.NotFoundError):
        sdk.completions.create(model="gpt-4", prompt="a", stream=True)
    with pytest.raises(openai.BadRequestError):
        sdk.completions.create(model=model, prompt="a", max_tokens=2048, stream=True)


def test_the_reply_its_header_and_the_log_share_one_id(server, sdk, model):
    reply = sdk.completions.create(model=model, prompt="a", max_tokens=2, temperature=0)
    assert reply.id == f"cmpl-{reply._request_id}"
    wait_for(lambda: f"200 id={reply._request_id} prompt_tokens=1 " in server.log(), "the log line")


def test_a_client_that_gives_up_is_noticed(server, sdk, model):
    with pytest.raises(openai.APITimeoutError):
        sdk.completions.create(
            model=model,
            prompt="a",
            extra_body=ENDLESS,
            extra_headers={"X-Request-ID": "impatient"},
            timeout=2,
        )
    wait_for(lambda: "499 id=impatient" in server.log(), "the hang-up")


def test_a_large_chunked_body_is_413(server):
    reply = Api(server.url).post("/generate", data=(b" " * 2**16 for _ in range(65)))
    assert reply.status_code == 413


def test_the_page_and_the_docs_are_served(server):
    api = Api(server.url)
    assert "playground" in api.get("/").text
    assert "/v1/completions" in api.get("/openapi.json").json()["paths"]
    assert api.ask("/generate/", text="a", max_tokens=0) == {"completion": "a"}


def test_a_second_ctrl_c_drops_the_running_requests(server):
    stream = Stream(server, max_tokens=30000, attention_window=32)
    server.replicas()[0].suspend()
    os.killpg(server.process.pid, signal.SIGINT)
    wait_for(lambda: "Press Ctrl-C again" in server.log(), "the first Ctrl-C to be heard")
    wait_for(lambda: not server.healthy(), "the drain to begin")
    assert_keeps_running(server)
    os.killpg(server.process.pid, signal.SIGINT)
    assert server.process.wait(120) == 0, "it waited out the drain_timeout of 300 s"
    assert not server.processes()
    assert "Traceback" not in server.log()
    with pytest.raises(requests.RequestException):
        stream.finish()
