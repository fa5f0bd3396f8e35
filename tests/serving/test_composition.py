"""Models inside someone else's Serve application, and the Python interface over a Serve handle.

The tests that need Ray share one cluster of two CPUs, and each class removes its applications.
"""

import json
import os
import re
import runpy
import subprocess
import sys
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import ray
import requests
import torch
from ray import serve

from benchmarks.harness.private_ray import free_port, local_ray, private_processes
from benchmarks.harness.server import wait_for
from serve_app import AsyncClient, Client, app, deployment
from serve_app.cluster import ray_compat, sizing
from serve_app.errors import SettingsError, UnavailableError
from serve_app.serving.composition import claims_of
from serve_app.settings.api import DEFAULT_URL
from tests.support.http import ENDLESS, wait_until
from tests.support.interface_suite import GREEDY, Awaited, InterfaceSuite, greedy_text

ROOT = Path(__file__).parents[2]
PYTHIA = "EleutherAI/pythia-14m"
PORT = free_port()
URL = f"http://127.0.0.1:{PORT}"
GUIDE = (ROOT / "docs/guides/ray-application.md").read_text("utf-8")
STORIES, RUN_STORIES, BEST_OF_N, CONFIG, RUN_BEST_OF_N, RAY_DATA = re.findall(
    r"```\w+\n(.*?)```",
    GUIDE.replace("EleutherAI/pythia-410m", PYTHIA)
    .replace(DEFAULT_URL, URL)
    .replace("port: 8000", f"port: {PORT}"),
    re.DOTALL,
)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"port": 8001}, "port: is a setting of the HTTP server"),
        ({"api_key": "secret"}, "api_key: .* needs no API key"),
        ({"cors_origins": "*"}, "cors_origins: is a setting of the HTTP server"),
        ({"max_replica": 2}, "did you mean max_replicas"),
        ({"min_replicas": -1}, "min_replicas"),
        ({"name": "a#b"}, "name: must be a word"),
    ],
)
def test_a_bad_setting_is_refused_at_once(settings, words):
    with pytest.raises(SettingsError, match=words):
        deployment(**settings)


def test_importing_an_application_does_not_touch_ray():
    with patch("ray.init", side_effect=AssertionError):
        exec(STORIES, module := {"__name__": "stories"})
    assert isinstance(module["app"], serve.Application) and not ray.is_initialized()


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({}, [(7, 0), (4, 2)]),
        ({"num_replicas": 3, "ray_actor_options": {"num_cpus": 2}}, [(2, 0), (4, 2)]),
        ({"ray_actor_options": {"num_cpus": 0, "num_gpus": 1}}, [(8, 0), (4, 1)]),
        ({"autoscaling_config": {"min_replicas": 2, "max_replicas": 9}}, [(6, 0), (4, 2)]),
        ({"autoscaling_config": {"min_replicas": 0, "max_replicas": 9}}, [(7, 0), (4, 2)]),
        ({"placement_group_bundles": [{"CPU": 1}, {"CPU": 1, "GPU": 2}]}, [(7, 0), (3, 0)]),
    ],
)
def test_room_is_left_for_the_users_deployments(options, left):
    own = serve.deployment(**options)(type("Own", (), {}))
    nodes = [{"CPU": 8}, {"CPU": 4, "GPU": 2}]
    nodes = sizing.beside(nodes, claims_of(ray_compat.deployment_options(own)))
    assert [(node["CPU"], node.get("GPU", 0)) for node in nodes] == left


class Pythia:
    """transformers' answers for the guide's generator."""

    def __init__(self):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(PYTHIA)
        self.model = AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float32)

    def greedy(self, prompt, count):
        inputs = self.tokenizer(prompt, return_tensors="pt")
        ids = self.model.generate(**inputs, max_new_tokens=count, do_sample=False, pad_token_id=0)
        new = ids[0, inputs.input_ids.shape[1] :]
        return self.tokenizer.decode(new, True, clean_up_tokenization_spaces=False)


@pytest.fixture(scope="module")
def pythia():
    return Pythia()


@pytest.fixture(scope="module")
def project(tmp_path_factory, pythia, tiny_folder):
    """The folder of the guide's files, in which a Ray with two CPUs has been started."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "stories.py").write_text(STORIES)
    (folder / "best_of_n.py").write_text(BEST_OF_N)
    (folder / "best_of_n.yaml").write_text(CONFIG)
    (folder / "with_data.py").write_text(RAY_DATA)
    paths = {
        "PYTHONPATH": f"{ROOT}{os.pathsep}{folder}",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    # Serve keeps its default threads, as in a user's own Ray. These only save CPU time.
    variables = ray_compat.LOCAL_SERVE_VARIABLES | {
        "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
        "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    }
    with chdir(folder), patch.dict(os.environ, paths), local_ray(variables=variables, num_cpus=2):
        os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
        os.environ["GPTJ_KV_CACHE_TOKENS"] = "4096"
        address = {"host": "127.0.0.1", "port": PORT}
        serve.start(proxy_location="EveryNode", http_options=address)
        yield folder
        serve.shutdown()


@contextmanager
def removing(name):
    try:
        yield
    finally:
        serve.delete(name)
        wait_for(lambda: ray.available_resources().get("CPU") == 2, "the CPUs to be free")


def shell(command):
    """Run one of the guide's commands. `serve run` leaves its application running."""
    command = command.replace("serve run", "serve run --non-blocking")
    return subprocess.check_output(command, shell=True, text=True, timeout=500)


def is_running(name):
    status = serve.status().applications[name]
    assert status.status != "DEPLOY_FAILED", status
    return status.status == "RUNNING"


def replicas(name):
    return private_processes(dict(os.environ), f"ServeReplica:{name}")


@pytest.mark.ray
@pytest.mark.usefixtures("project")
class TestTheGuide:
    def test_own_routes_in_front_of_a_model_that_outlasts_an_update(self, pythia):
        start, title, story = RUN_STORIES.splitlines()
        with removing("default"):
            shell(start)
            wanted = pythia.greedy("A story about a ferry, titled", 8)
            assert json.loads(shell(title)) == {"title": wanted}
            assert shell(story) == pythia.greedy("The river rose", 64)
            refused = requests.get(f"{URL}/title", {"about": "a " * 3000}, timeout=60)
            assert refused.status_code == 400 and "2048" in refused.text.replace(",", "")

            [before] = replicas("default:Model_Replica")
            with Client(serve.get_deployment_handle("Model", "default")) as client:
                options = {"max_tokens": 300, "ignore_eos": True, "seed": 0}
                stream = client.stream("The river rose", **options)
                serve.run(runpy.run_path("stories.py")["app"])
                [whole] = client.generate("The river rose", **options)
                assert "".join(piece.text for piece in stream) == whole.text
            assert json.loads(shell(title)) == {"title": wanted}
            assert replicas("default:Model_Replica") == [before]

    def test_best_of_n_from_a_config_file(self, project, pythia):
        from transformers import AutoModelForSequenceClassification

        reward = AutoModelForSequenceClassification.from_pretrained(
            PYTHIA, num_labels=1, pad_token_id=1, dtype=torch.float32
        )
        reward.save_pretrained(project / "my-reward-model")
        pythia.tokenizer.save_pretrained(project / "my-reward-model")
        start, ask = RUN_BEST_OF_N.splitlines()
        with removing("best-of-n"):
            shell(start)
            wait_for(lambda: is_running("best-of-n"), "the application", 400)
            ranked = json.loads(shell(ask))
            assert ray.available_resources().get("CPU", 0) == 0
            names = serve.status().applications["best-of-n"].deployments.keys()
        assert names == {"BestOfN", "Generator", "Generator_Replica", "Reward", "Reward_Replica"}
        texts = ["The best way to cross a river is" + one["text"] for one in ranked]
        wanted = [reward(**pythia.tokenizer(t, return_tensors="pt")).logits.item() for t in texts]
        assert len(set(texts)) == 8
        assert [one["reward"] for one in ranked] == pytest.approx(wanted, abs=1e-2)
        assert wanted[0] == max(wanted)

    def test_ray_data(self, pythia):
        with removing("model"):
            rows = runpy.run_path("with_data.py", run_name="__main__")["rows"]
        found = {row["prompt"]: row["completion"] for row in rows}
        assert len(rows) == len(found) == 100
        for prompt in ("Chapter 0.", "Chapter 57.", "Chapter 99."):
            assert found[prompt] == pythia.greedy(prompt, 8)


@pytest.mark.ray
@pytest.mark.usefixtures("project")
class TestAnApplicationThatCannotStart:
    def run(self, *models, **options):
        own = serve.deployment(**options)(type("Own", (), {}))
        serve.run(own.bind(*models), name="doomed")

    def test_no_cpu_is_left(self):
        with pytest.raises(SettingsError, match=r"^Model: .* other deployments need 2 CPU"):
            self.run(deployment(model=PYTHIA), num_replicas=2)

    def test_the_models_do_not_fit_together(self):
        models = [deployment(model=PYTHIA, cpus_per_replica=1) for _ in range(2)]
        with pytest.raises(SettingsError, match=r"^Model: .* other deployments need 2 CPU"):
            self.run(*models)

    def test_a_name_is_taken(self):
        with pytest.raises(SettingsError, match="two deployments named Own"):
            self.run(deployment(model=PYTHIA, name="Own"))


@pytest.fixture(scope="class")
def handle(project, tiny_folder):
    """The handle of a `serve_app:app` that has an API key."""
    settings = {"model": tiny_folder, "dtype": "float32", "cpus_per_replica": 1, "api_key": "key"}
    with removing("default"):
        yield serve.run(app(settings))


@pytest.mark.ray
class TestAHandle(InterfaceSuite):
    @pytest.fixture(params=[Client, AsyncClient])
    def model(self, request, handle):
        client = request.param(handle, retries=0)  # A retry would hide a call that was cut off.
        with Awaited(client) if request.param is AsyncClient else client as model:
            yield model

    @pytest.fixture
    def running(self, handle):
        with Client(handle) as client:
            yield lambda: sum(r["running"] + r["waiting"] for r in client.status()["replicas"])

    def test_http_still_needs_the_key(self, handle):
        assert requests.get(f"{URL}/status", timeout=60).status_code == 401

    def test_closing_a_client_aborts_its_calls(self, handle, running):
        with Client(handle) as other:
            with Awaited(AsyncClient(handle, retries=0)) as model:
                call = model.start(model.model.generate("Hello", **ENDLESS))
                twin = other.stream("Hello", **ENDLESS)  # Unless aborted, the two end together.
                wait_until(lambda: running() == 2)
            wait_until(lambda: running() == 1)
            twin.close()
        wait_until(lambda: running() == 0)
        with pytest.raises(UnavailableError, match="closed"):
            call.result(0)

    def test_a_blocking_client_on_the_loop_of_serves_router(self, handle, tiny_folder):
        variables = {"runtime_env": {"env_vars": ray_compat.ONE_THREAD_VARIABLES}}

        @serve.deployment(ray_actor_options={"num_cpus": 0} | variables)
        class Blocking:
            async def __call__(self, model, options):
                model.options()  # This ties the handle's router to the loop that will be blocked.
                return Client(model, timeout=60).generate("Hello", **options)[0].text

        own = serve.run(Blocking.bind(), name="blocking", route_prefix=None)
        try:
            assert own.remote(handle, GREEDY).result() == greedy_text(tiny_folder, "Hello", 5)
            with pytest.raises(UnavailableError, match=r"deployment Blocking: .*answer_requests"):
                Client(own, retries=0).generate("Hello")
        finally:
            serve.delete("blocking")

    def test_requests_go_by_a_socket_on_loopback(self, handle):
        host, port, *_ = handle.socket_address.remote().result()
        assert host == "127.0.0.1"

        def is_connected():
            return any(one.raddr == (host, port) for one in psutil.Process().net_connections())

        with Client(handle, retries=0) as client:
            wait_until(lambda: client.status() and is_connected())
        wait_until(lambda: not is_connected())

    def test_a_client_that_cannot_connect_uses_rays_calls(self, handle, tiny_folder):
        firewall = patch("asyncio.open_connection", side_effect=ConnectionRefusedError)
        with firewall as connect, Awaited(AsyncClient(handle, retries=0)) as model:

            def running():
                return sum(r["running"] + r["waiting"] for r in model.status()["replicas"])

            assert model.generate("Hello", **GREEDY)[0].text == greedy_text(tiny_folder, "Hello", 5)
            self.test_a_cancelled_task_is_aborted_and_its_neighbour_is_not(model, running)
        assert connect.called

    def test_a_stream_resumes_and_a_new_call_needs_no_retry_if_the_ingress_dies(self, handle):
        options = {"max_tokens": 600, "ignore_eos": True, "seed": 0}
        with Client(handle, retries=0) as client, Client(handle) as resuming:
            [whole] = client.generate("Hello", **options)
            texts = {client.generate("Hello", **GREEDY)[0].text for _ in range(3)}
            [ingress] = replicas("default:Ingress")
            texts.add(client.generate("Hello", **GREEDY)[0].text)
            stream = resuming.stream("Hello", **options)
            tokens = next(stream).token_ids
            ingress.kill()
            texts.add(client.generate("Hello", **GREEDY)[0].text)
            tokens += [token for piece in stream for token in piece.token_ids]
        assert len(texts) == 1 and tokens == whole.token_ids

    def test_a_stream_resumes_after_its_replica_is_killed(self, handle):
        options = {"max_tokens": 600, "ignore_eos": True, "seed": 0}
        with Client(handle, retries=0) as client:
            [whole] = client.generate("Hello", **options)
            [[[vector]]] = client.hidden_states("Bye", layers=[1])
            steering = options | {"interventions": [{"layer": 1, "add": vector, "scale": 4}]}
            [steered] = client.generate("Hello", **steering)
            [before] = client.status()["replicas"]
            [process] = replicas("default:Replica")
            streams = [client.stream("Hello", **one) for one in (options, steering)]
            begun = [next(stream) for stream in streams]
            process.kill()
            tokens, steered_tokens = (
                [token for piece in (first, *stream) for token in piece.token_ids]
                for first, stream in zip(begun, streams, strict=True)
            )
            [after] = client.status()["replicas"]
        assert tokens == whole.token_ids and after["id"] != before["id"]
        assert steered_tokens == steered.token_ids != tokens
