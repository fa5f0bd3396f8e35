"""Two ingresses behind one address: with no proxy, with HAProxy, and with Serve's Python proxy."""

import re
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import requests

from benchmarks.harness.private_ray import free_port, private_processes, private_ray
from benchmarks.harness.server import PATIENCE, wait_for
from tests.serving.calls import (
    Stream,
    assert_a_stalled_reader_is_cut_off,
    complete,
    post,
)
from tests.serving.quiet import quiet_server
from tests.support.http import Api

pytestmark = [pytest.mark.ray, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]

HOLD_A_CLUSTER = """
import ray
from serve_app.cluster.connection import connect
connect("local", num_cpus=2)
print(ray.get_runtime_context().gcs_address, flush=True)
input()
"""


@contextmanager
def served(front, **settings):
    if front != "haproxy":
        flags = ["--route-prefix", "/gptj"] if front == "proxy" else []
        with quiet_server(flags=flags, wait=False, **settings) as server:
            server.url += "".join(flags[1:])
            server.fronts = lambda title: server.processes(title)
            yield server
        return
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with private_ray() as env:
        env |= {f"RAY_SERVE_HAPROXY_{kind}_PORT": str(free_port()) for kind in ("STATS", "METRICS")}
        with subprocess.Popen([sys.executable, "-c", HOLD_A_CLUSTER], env=env, **pipes) as holder:
            try:
                address = next(
                    line.strip() for line in holder.stdout if re.match(r"127.*:\d+$", line)
                )
                joined = {"RAY_ADDRESS": address, "HOME": env["HOME"], "RAY_AUTH_MODE": "token"}
                with quiet_server(env=joined, wait=False, **settings) as server:
                    server.fronts = lambda title: private_processes(env, title)
                    yield server
            finally:
                holder.kill()


def wait_for_both_ingresses(server):
    """Wait until both ingresses have answered. HAProxy learns of an ingress about a second after
    Serve does.
    """

    def both_have_answered():
        Api(server.url).ask("/tokenize", prompt="a")
        return len(set(re.findall(r"Ingress pid=(\d+)\).* POST /tokenize 200", server.log()))) == 2

    wait_for(both_have_answered, "both ingresses")


def assert_aborts_find_their_generations(server):
    """Abort Kobold generations by key. Each call opens a connection, so it may reach either
    ingress.
    """
    api, keys = Api(server.url), [f"KCPP{n}" for n in range(8)]
    endless = {"max_length": 30000, "max_context_length": 32000, "attention_window": 32}
    body = {"prompt": "a", "bypass_eos": True} | endless

    def runs(key):
        return api.ask("/api/extra/generate/check", genkey=key)["results"][0]["text"]

    with ThreadPoolExecutor(len(keys)) as pool:
        replies = [pool.submit(api.ask, "/api/v1/generate", **body, genkey=key) for key in keys]
        wait_for(lambda: all(map(runs, keys)), "the generations")
        for place, key in enumerate(keys):
            assert all(map(runs, keys[place:]))
            assert api.ask("/api/extra/abort", genkey=key)["success"] == "true"
            assert replies[place].result()["results"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("front", ["none", "haproxy", "proxy"])
def test_the_work_divides_stalled_readers_go_and_a_stop_drains_both(tiny_folder, front):
    with served(front, model=tiny_folder, ingress_replicas=2, reader_timeout=1) as server:
        server.wait_until_ready(180)
        assert bool(server.fronts("haproxy -")) == (front == "haproxy")
        assert front != "none" or not server.fronts("ProxyActor")

        wait_for_both_ingresses(server)
        with ThreadPoolExecutor(16) as pool:
            answers = list(pool.map(lambda _: complete(server, seed=1), range(60)))
        assert answers == answers[:1] * 60
        line = re.compile(r"Ingress pid=(\d+)\).* POST /v1/completions 200")
        wait_for(lambda: len(line.findall(server.log())) == 60, "a log line for each")
        shares = Counter(line.findall(server.log()))
        assert len(shares) == 2 and min(shares.values()) >= 10
        reply = post(server, max_tokens=1, headers={"X-Request-ID": "mine"})
        assert reply.headers["X-Request-ID"] == "mine"
        assert requests.get(f"{server.url}/openapi.json", timeout=60).ok

        assert_a_stalled_reader_is_cut_off(server)
        assert_aborts_find_their_generations(server)

        streams = [Stream(server, max_tokens=600, seed=1) for _ in range(8)]
        server.process.send_signal(signal.SIGTERM)
        assert [len(stream.finish()[0][1]) for stream in streams] == [600] * 8
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log()
