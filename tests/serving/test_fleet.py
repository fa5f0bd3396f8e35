"""Three ingresses and two replicas behind API keys. The last test stops the shared server."""

import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import requests

from benchmarks.harness.server import PATIENCE, wait_for
from tests.serving.calls import Stream, assert_keeps_running, post
from tests.serving.monitoring import prometheus, queries
from tests.serving.quiet import quiet_server

pytestmark = [pytest.mark.ray, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]

USER, SCRAPER = ({"Authorization": f"Bearer {key}"} for key in ("user", "scraper"))


@pytest.fixture(scope="module")
def server(tiny_folder, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("fleet") / "keys").write_text("scraper\nuser\n")
    sizes = {"ingress_replicas": 3, "min_replicas": 2, "max_replicas": 2}
    with quiet_server(model=tiny_folder, api_key_file=keys, **sizes) as running:
        yield running


def other_ingresses(server, reply):
    """Return the ingresses that do not hold the connection of a reply that is still unread."""
    ours = reply.raw.connection.sock.getsockname()
    return [
        ingress
        for ingress in server.processes(":Ingress")
        if ours not in [connection.raddr for connection in ingress.net_connections()]
    ]


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus")
def test_every_query_has_data_and_the_counts_are_the_whole_fleets(server, tmp_path):
    with prometheus(server, "scraper", tmp_path) as ask, ThreadPoolExecutor(8) as pool:
        assert requests.get(f"{server.url}/metrics", timeout=60).status_code == 401
        statuses, empty = [], queries()

        def send(number):
            return post(server, headers=USER, max_tokens=20, top_p=2 if number == 0 else 1)

        def all_have_data():
            statuses.extend(reply.status_code for reply in pool.map(send, range(16)))
            empty[:] = [query for query in empty if not ask(query)]
            return not empty

        with suppress(TimeoutError):
            wait_for(all_have_data, "data", timeout=90, pause=1)
        assert empty == []

        good = statuses.count(200)
        counts = {
            'sum(gptj_requests_total{route="/v1/completions",status="200"})': good,
            'sum(gptj_requests_total{status="400"})': len(statuses) - good,
            "sum(gptj_queue_seconds_count)": good,
            "sum(gptj_generated_tokens_total)": 20 * good,
            "count(gptj_kv_blocks)": 2,
            "count(gptj_replicas_ready == 2)": 3,
        }
        wait_for(lambda: all(ask(query) == [counts[query]] for query in counts), "a scrape", 60)
        assert ask("count(ALERTS)") == []


def test_a_frozen_ingress_costs_only_its_own_answer(server):
    # The kernel shares new connections among all three, so the test keeps one connection open.
    with requests.Session() as session:

        def reporting():
            page = session.get(f"{server.url}/metrics", headers=SCRAPER, timeout=60).text
            return len(re.findall(r"^gptj_replicas_ready\{", page, re.MULTILINE))

        wait_for(lambda: reporting() == 3, "every ingress")
        reply = session.get(f"{server.url}/health", stream=True, timeout=60)
        frozen, _ = other_ingresses(server, reply)
        assert reply.content  # Reading the body returns the connection to the session.
        frozen.suspend()
        try:
            counts = [reporting() for _ in range(3)]
        finally:
            frozen.resume()
        assert max(counts) == 2
        wait_for(lambda: reporting() == 3, "the frozen ingress to answer again")


def test_an_ingress_that_dies_in_a_drain_leaves_the_others_to_finish(server):
    stream, replicas = Stream(server, headers=USER, max_tokens=2000, seed=1), server.replicas()
    for replica in replicas:
        replica.suspend()
    idle, _ = other_ingresses(server, stream.reply)
    idle.suspend()  # Otherwise this ingress would finish draining at once.
    server.process.send_signal(signal.SIGTERM)
    wait_for(lambda: "Press Ctrl-C again" in server.log(), "the signal to be heard")
    assert_keeps_running(server)
    idle.kill()
    assert_keeps_running(server)
    for replica in replicas:
        replica.resume()
    assert len(stream.finish()[0][1]) == 2000
    assert server.process.wait(PATIENCE) == 0
