"""A real Prometheus, with the alert rules and the dashboard's queries from deploy/."""

import json
import math
import re
import subprocess
from contextlib import contextmanager, suppress

import requests
import yaml

from benchmarks.harness.private_ray import free_port
from tests.serving import manifests

MONITORING = manifests.resources("monitoring.yaml")
RULES = MONITORING["PrometheusRule"]["spec"]


def queries():
    """Return every panel's query, and every alert's without its threshold, so that it has data."""
    dashboard = json.loads((manifests.ROOT / "deploy/grafana-dashboard.json").read_text())
    shown = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    filled = [q.replace("$job", "gptj-serve").replace("$__rate_interval", "1m") for q in shown]
    return filled + [re.sub(r" [<>] [\d.]+$", "", r["expr"]) for r in RULES["groups"][0]["rules"]]


@contextmanager
def prometheus(server, key, folder):
    """Scrape the server, and yield a function that returns a query's values."""
    [endpoint] = MONITORING["PodMonitor"]["spec"]["podMetricsEndpoints"]
    job = {
        "job_name": endpoint["relabelings"][0]["replacement"],
        "metrics_path": endpoint["path"],
        "authorization": {"credentials": key},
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
