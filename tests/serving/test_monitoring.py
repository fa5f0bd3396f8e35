"""A real Prometheus, with deploy/'s rules and dashboard, against a server under load."""

import json
import math
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
import requests
import yaml

from benchmarks.harness.private_ray import free_port
from benchmarks.harness.server import running_server, wait_for
from tests.serving import manifests
from tests.serving.calls import post

pytestmark = [
    pytest.mark.ray,
    pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus"),
]

MONITORING = manifests.resources("monitoring.yaml")
RULES = MONITORING["PrometheusRule"]["spec"]


def queries():
    """An alert's without its threshold, since all is well."""
    dashboard = json.loads((manifests.ROOT / "deploy/grafana-dashboard.json").read_text())
    shown = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    filled = [q.replace("$job", "gptj-serve").replace("$__rate_interval", "1m") for q in shown]
    return filled + [re.sub(r" [<>] [\d.]+$", "", r["expr"]) for r in RULES["groups"][0]["rules"]]


@contextmanager
def prometheus(server, folder):
    [endpoint] = MONITORING["PodMonitor"]["spec"]["podMetricsEndpoints"]
    job = {
        "job_name": endpoint["relabelings"][0]["replacement"],
        "metrics_path": endpoint["path"],
        "authorization": {"credentials": "scraper"},
        "static_configs": [{"targets": [server.url.removeprefix("http://")]}],
    }
    config = {"global": {"scrape_interval": "3s"}, "rule_files": ["rules"], "scrape_configs": [job]}
    (folder / "rules").write_text(yaml.safe_dump(RULES))
    (folder / "config").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=config", "--storage.tsdb.path=data", f"--web.listen-address={address}"]

    def ask(query):
        with suppress(requests.RequestException):
            reply = requests.get(f"http://{address}/api/v1/query", {"query": query}, timeout=60)
            values = [float(series["value"][1]) for series in reply.json()["data"]["result"]]
            return [value for value in values if not math.isnan(value)]
        return []

    with subprocess.Popen(["prometheus", *flags], cwd=folder) as process:
        try:
            yield ask
        finally:
            process.kill()


def test_every_query_has_data_and_the_counts_are_the_whole_fleets(tiny_folder, tmp_path):
    (keys := tmp_path / "keys").write_text("scraper\nuser\n")
    fleet = {"ingress_replicas": 2, "min_replicas": 2, "max_replicas": 2}
    with (
        running_server(model=tiny_folder, api_key_file=keys, **fleet) as server,
        prometheus(server, tmp_path) as ask,
        ThreadPoolExecutor(8) as pool,
    ):
        assert requests.get(f"{server.url}/metrics", timeout=60).status_code == 401
        statuses, empty = [], queries()

        def send(number):
            key = {"Authorization": "Bearer user"}
            return post(server, headers=key, max_tokens=20, top_p=2 if number == 0 else 1)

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
            "count(gptj_replicas_ready == 2)": 2,
        }
        wait_for(lambda: all(ask(query) == [counts[query]] for query in counts), "a scrape", 60)
        assert ask("count(ALERTS)") == []
