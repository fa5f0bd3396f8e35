"""Updates and lost nodes under load, with the RayService's Serve config and topology.

The tests share one service, and each starts from the state that the one before it left.
"""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import requests
import yaml

from benchmarks.harness.cluster import end_node
from benchmarks.harness.private_ray import free_port
from benchmarks.harness.server import wait_for
from serve_app import LLM, Client
from tests.serving import faults
from tests.serving.calls import Stream, post
from tests.serving.manifests import serve_config
from tests.serving.quiet import quiet_cluster

pytestmark = pytest.mark.ray

KEY = {"Authorization": "Bearer on-the-head"}
PROMPT, OPTIONS = "Once upon a time", {"max_tokens": 60, "temperature": 0, "ignore_eos": True}


class Service:
    def __init__(self, cluster, models):
        self.cluster, self.port, self.server = cluster, free_port(), None
        self.texts = {
            str(model): LLM(model, kv_cache_tokens=256).generate(PROMPT, **OPTIONS)[0].text
            for model in models
        }
        self.args = {"model": str(models[0]), "ingress_replicas": 2, "kv_cache_tokens": 4096}
        self.args |= {"min_replicas": 1, "max_replicas": 1, "node_labels": ["pool=ours"]}

    def apply(self, **changes):
        """Deploy the Serve config with these changes to its arguments, as KubeRay does."""
        self.args |= changes
        config, file = serve_config(), Path(self.cluster.env["HOME"], "serve.yaml")
        config["http_options"] = {"host": "127.0.0.1", "port": self.port}
        config["applications"][0] |= {"args": self.args, "runtime_env": faults.RUNTIME_ENV}
        file.write_text(yaml.safe_dump(config))
        if self.server is None:
            self.server = self.cluster.launch(f"http://127.0.0.1:{self.port}", "serve", "run", file)
            self.server.wait_until_ready(240)
            wait_for(lambda: faults.INSTALLED in self.server.log(), "the steps to be slowed")
        else:
            done = self.cluster.run("serve", "run", "--non-blocking", file)
            assert done.returncode == 0, done.stdout

    def ingresses(self):
        return set(self.server.processes(":Ingress"))

    def update(self, **changes):
        """Apply the changes, and wait until the old ingresses have ended."""
        before = self.ingresses()
        self.apply(**changes)
        wait_for(lambda: not before & self.ingresses(), "the old ingresses to go", 240, pause=1)

    def answer(self, stream):
        """Send one request, check that its text is that of the model it names, and return that
        name.
        """
        reply = post(self.server, PROMPT, headers=KEY, stream=stream, **OPTIONS)
        assert reply.status_code == 200, reply.text
        *events, last = reply.text.strip().split("\n\n") if stream else (reply.text, "[DONE]")
        assert last.endswith("[DONE]"), last
        pieces = [json.loads(event.removeprefix("data: ")) for event in events]
        [model] = {piece["model"] for piece in pieces}
        assert "".join(piece["choices"][0]["text"] for piece in pieces) == self.texts[model]
        return model

    @contextmanager
    def load(self):
        """Send requests from three threads, and yield a growing list of the models that answered.

        The test fails if any request does. None is retried.
        """
        models, over = [], threading.Event()

        def client(stream):
            for _ in itertools.takewhile(lambda _: not over.is_set(), range(5000)):
                models.append(self.answer(stream))

        with ThreadPoolExecutor() as pool:
            clients = [pool.submit(client, stream) for stream in (True, True, False)]
            try:
                yield models
                seen = len(models)
                wait_for(lambda: len(models) > seen + 5 or any(c.done() for c in clients), "more")
            finally:
                over.set()
            for finished in clients:
                finished.result()


@pytest.fixture(scope="module")
def service(tiny_folder, offline_folder):
    with quiet_cluster("--num-cpus=0", GPTJ_API_KEY="on-the-head") as cluster:
        for _ in range(2):
            cluster.add_node(1, pool="ours")
        service = Service(cluster, [tiny_folder, offline_folder])
        try:
            service.apply()
            yield service
        finally:
            print(service.server.log())


def test_the_key_and_the_banner_are_those_of_the_head(service):
    assert post(service.server).status_code == 401
    assert f"cpu) at http://127.0.0.1:{service.port}\n" in service.server.log()
    [replica], proxies = service.server.replicas(), service.server.processes("haproxy -")
    assert proxies and not any(replica.parent() in proxy.parents() for proxy in proxies)


def test_a_model_that_cannot_be_read_leaves_the_old_one_serving(service, tiny_folder):
    with service.load() as models:
        service.apply(model="./nowhere")
        wait_for(lambda: "'./nowhere' does not exist" in service.server.log(), "the refusal")
    service.args["model"] = str(tiny_folder)
    assert set(models) == {str(tiny_folder)}


def test_a_new_model_starts_beside_the_old_where_there_is_room(service, offline_folder):
    with service.load() as models:
        service.update(model=str(offline_folder))
    assert len(set(models)) == 2 and models[-1] == str(offline_folder)


def test_scaling_and_http_settings_reload_no_weights_and_break_no_idle_connection(service):
    wait_for(lambda: len(service.server.replicas()) == 1, "one replica")
    [replica], owners = service.server.replicas(), set(service.server.processes("WeightOwner"))
    with service.load(), requests.Session() as idle:
        idle.get(f"{service.server.url}/health").raise_for_status()
        service.update(
            min_replicas=2, max_replicas=2, stall_timeout=99, cors_origins=["*"], max_queue=500
        )
        # The connection stays with an old HAProxy process, which knows only the old ingresses.
        assert idle.get(f"{service.server.url}/v1/models", headers=KEY).status_code == 200
        wait_for(lambda: len(service.server.ready_replicas()) == 2, "a second replica")
    assert replica in service.server.replicas()
    assert set(service.server.processes("WeightOwner")) <= owners
    reply = requests.get(f"{service.server.url}/health", headers={"Origin": "https://a.example"})
    assert reply.headers["Access-Control-Allow-Origin"] == "*"


def test_a_new_model_takes_the_place_of_the_old_where_there_is_none(service, tiny_folder):
    before = set(service.server.replicas())
    with service.load() as models:
        service.update(model=str(tiny_folder))
        wait_for(lambda: len(set(service.server.ready_replicas()) - before) == 2, "new replicas")
    assert len(set(models)) == 2 and models[-1] == str(tiny_folder)


def test_killing_an_ingress_breaks_only_its_streams_and_the_client_resumes_them(service):
    options = OPTIONS | {"max_tokens": 300}
    clients = [Client(service.server.url, api_key="on-the-head") for _ in range(6)]
    expected = clients[0].generate(PROMPT, **options)[0].text
    streams = [client.stream(PROMPT, **options) for client in clients]
    plain = [Stream(service.server, PROMPT, headers=KEY, **options) for _ in range(8)]
    begun = [next(stream).text for stream in streams]
    victim, _ = service.ingresses()
    victim.kill()
    victim.wait(60)  # Until it has exited, its socket still accepts connections.
    for _ in range(4):
        service.answer(stream=False)
    for start, stream in zip(begun, streams, strict=True):
        assert start + "".join(piece.text for piece in stream) == expected
    with ThreadPoolExecutor() as pool:
        outcomes = [pool.submit(stream.finish) for stream in plain]
    whole = [outcome.result()[0][0] for outcome in outcomes if not outcome.exception()]
    assert 0 < len(whole) < len(plain) and set(whole) == {expected}
    wait_for(lambda: len(service.ingresses()) == 2, "another ingress")


def test_a_drained_node_and_a_lost_one_lose_no_request(service):
    service.cluster.add_node(1, pool="ours")
    drained, lost = service.server.replicas()
    node = next(word for word in drained.parent().cmdline() if word.startswith("--node_id="))
    with service.load():
        done = service.cluster.run(
            *("ray", "drain-node", "--node-id", node.partition("=")[2]),
            *("--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "a spot notice"),
            *("--deadline-remaining-seconds", 120),
        )
        assert done.returncode == 0, done.stdout
        wait_for(lambda: drained not in service.server.replicas(), "the replica to move")
        wait_for(lambda: len(service.server.ready_replicas()) == 2, "its successor")
        streams = [Stream(service.server, headers=KEY, max_tokens=300, seed=1) for _ in range(4)]
        end_node(lost)
        answers = [stream.finish() for stream in streams]
    assert answers == answers[:1] * 4 and len(answers[0][0][1]) == 300
    wait_for(lambda: "is resumed" in service.server.log(), "the log line")


def test_an_update_of_a_sleeping_service_fails_no_request(service, offline_folder):
    """The old ingresses can get no replica of their model, so they pass requests to the new."""
    service.update(min_replicas=0, downscale_delay=1)
    wait_for(lambda: not service.server.replicas(), "the replicas to go", 240)
    before = service.ingresses()
    with ThreadPoolExecutor() as pool:
        update = pool.submit(service.update, model=str(offline_folder), downscale_delay=300)
        wait_for(lambda: service.ingresses() - before, "the new ingresses to be begun", 240, 0.05)
        answers = list(pool.map(service.answer, [True, False]))
        update.result()
    assert answers == [str(offline_folder)] * 2
