"""Two models and an unrelated application on one cluster, as in docs/guides/deployment.md."""

import signal
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests

from benchmarks.harness.private_ray import free_port
from benchmarks.harness.server import PATIENCE, wait_for
from tests.serving.calls import complete, post
from tests.serving.quiet import quiet_cluster

pytestmark = pytest.mark.ray

STRANGER = """
import sys
from ray import serve
serve.start(http_options={"host": "127.0.0.2", "port": int(sys.argv[1])})

@serve.deployment(ray_actor_options={"num_cpus": 1})
def hello():
    return "hello"

serve.run(hello.bind(), route_prefix="/hello")
"""


@pytest.fixture(scope="module")
def cluster():
    with quiet_cluster("--num-cpus=3") as cluster:
        cluster.url = f"http://127.0.0.2:{free_port()}"
        done = cluster.run("python", "-c", STRANGER, cluster.url.rpartition(":")[2])
        assert done.returncode == 0, done.stdout
        yield cluster


def serve(cluster, name, model, *flags, **variables):
    place = ("--name", name, "--route-prefix", f"/{name}", "--model", model)
    return cluster.launch(f"{cluster.url}/{name}", "gptj", "serve", *place, *flags, **variables)


def assert_refused(server, words):
    assert server.process.wait(PATIENCE) == 1
    assert words in server.log() and "Traceback" not in server.log(), server.log()


def test_a_strangers_name_and_route_are_refused(cluster, tiny_folder):
    assert_refused(serve(cluster, "default", tiny_folder), "another kind of application")
    assert_refused(serve(cluster, "hello", tiny_folder), "the application default has /hello")


def test_each_takes_what_is_free_and_removes_only_itself(cluster, tiny_folder, offline_folder):
    first = serve(cluster, "first", tiny_folder, "--cpus-per-replica=1", "--port=8123")
    first.wait_until_ready(240)
    assert f"at {first.url}\n" in first.log() and "host and port have no effect" in first.log()
    second = serve(cluster, "second", offline_folder)
    second.wait_until_ready(240)
    assert_refused(serve(cluster, "third", tiny_folder), "Ray sees none free")
    assert_refused(serve(cluster, "first", offline_folder), "another command is serving")
    names = [post(server, max_tokens=1).json()["model"] for server in (first, second)]
    assert names == [str(tiny_folder), str(offline_folder)]

    [replica] = second.processes("ServeReplica:second:Replica")
    place = ("--name", "second", "--route-prefix", "/second", "--non-blocking")
    settings = (f"model={offline_folder}", "served_names=renamed")
    update = cluster.run("serve", "run", *place, "serve_app:app", *settings)
    assert update.returncode == 0 and f"at {second.url}\n" in update.stdout, update.stdout
    assert second.processes("ServeReplica:second:Replica") == [replica]

    # After the update, the second command no longer owns the application that it started.
    assert [first.stop(signal.SIGINT), second.stop()] == [0, 0]
    wait_for(lambda: not first.processes("ServeReplica:first"), "the first to go")
    assert post(second, max_tokens=1).json()["model"] == "renamed"
    assert requests.get(f"{cluster.url}/hello", timeout=60).text == "hello"


def test_a_start_outlasts_an_outage_with_the_launchers_variables(cluster, offline_folder, tmp_path):
    with tarfile.open(tmp_path / "model.tar", "w") as archive:
        archive.add(offline_folder, "model")
    mended = threading.Event()

    class Flaky(SimpleHTTPRequestHandler):
        def send_head(self):
            return super().send_head() if mended.is_set() else self.send_error(503)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Flaky, directory=tmp_path)) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{site.server_port}/model.tar"
        server = serve(cluster, "patient", url, HF_ASSETS_CACHE=str(tmp_path / "assets"))
        wait_for(lambda: "Trying again in 2 s" in server.log(), "a second failure")
        mended.set()
        server.wait_until_ready(240)
        site.shutdown()
    assert len(complete(server, max_tokens=3)[0][1]) == 3
    assert list(tmp_path.glob("assets/**/config.json"))
