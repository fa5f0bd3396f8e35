"""`gptj stop`, on a cluster that also runs an unrelated Serve application."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import yaml

from benchmarks.harness.server import wait_for
from tests.serving import faults
from tests.serving.calls import Stream, post
from tests.serving.quiet import quiet_cluster

pytestmark = pytest.mark.ray

URL = "http://127.0.0.1:8000"
STRANGER = """
from ray import serve

@serve.deployment(ray_actor_options={"num_cpus": 0})
def hello():
    return "hello"

app = hello.bind()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A cluster whose Serve has Ray's default options, as a plain `serve run` leaves it."""
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", 8000)) == 0:
            pytest.skip("Serve's default port is in use")
    with quiet_cluster("--num-cpus=2") as cluster:
        cluster.folder = tmp_path_factory.mktemp("applications")
        (cluster.folder / "other.py").write_text(STRANGER)
        place = ("--name", "other", "--route-prefix", "/other", "--app-dir", cluster.folder)
        done = cluster.run("serve", "run", "--non-blocking", *place, "other:app")
        assert done.returncode == 0, done.stdout
        yield cluster


def deploy(cluster, model, **variables):
    runtime_env = {"env_vars": faults.RUNTIME_ENV["env_vars"] | variables}
    application = {"name": "ours", "route_prefix": "/ours", "import_path": "serve_app:app"}
    application |= {
        "args": {"model": str(model), "cpus_per_replica": 1},
        "runtime_env": runtime_env,
    }
    file = cluster.folder / "serve.yaml"
    file.write_text(yaml.safe_dump({"applications": [application]}))
    return cluster.launch(f"{URL}/ours", "serve", "run", file)


def assert_stops(cluster, server):
    done = cluster.run("gptj", "stop", "--name", "ours")
    assert done.returncode == 0 and "Stopped ours." in done.stdout, done.stdout
    wait_for(lambda: not server.processes("ServeReplica:ours"), "its processes to end", 30)
    assert "Traceback" not in done.stdout + server.log(), server.log()
    assert requests.get(f"{URL}/other", timeout=60).text == "hello"


def test_gptj_serve_starts_beside_a_plain_serve_run(cluster, tiny_folder):
    place = ("--name", "ours", "--route-prefix", "/ours", "--model", tiny_folder)
    server = cluster.launch(f"{URL}/ours", "gptj", "serve", *place)
    server.wait_until_ready(240)
    assert post(server, max_tokens=1).ok
    refused = cluster.run("gptj", "stop", "--name", "ours")
    assert refused.returncode == 1 and "a command is serving ours" in refused.stdout
    assert server.stop() == 0


def test_stop_leaves_a_strangers_application_alone(cluster):
    for name, words in (("other", "another kind of application"), ("nobody", "the cluster has")):
        done = cluster.run("gptj", "stop", "--name", name)
        assert done.returncode == 1 and words in done.stdout, done.stdout


def test_stop_finishes_the_running_requests(cluster, tiny_folder):
    server = deploy(cluster, tiny_folder)
    try:
        server.wait_until_ready(240)
        remote = post(server, max_tokens=1, headers={"X-Forwarded-For": "203.0.113.9"})
        assert remote.status_code == 403 and "allow_anonymous" in remote.text
        stream = Stream(server, max_tokens=900, seed=1)
        with ThreadPoolExecutor() as pool:
            finishing = pool.submit(stream.finish)
            assert_stops(cluster, server)
        assert len(finishing.result()[0][1]) == 900
    finally:
        server.process.kill()


def test_a_replica_is_stopped_while_it_loads(cluster, tiny_folder):
    server = deploy(cluster, tiny_folder, HANG_WHILE_LOADING="1")
    try:
        wait_for(lambda: faults.LOADING in server.log(), "the replica to begin loading", 240)
        assert_stops(cluster, server)
    finally:
        server.process.kill()
