"""Starts or joins Ray, and says what the cluster has."""

import atexit
import logging
from contextlib import suppress
from typing import Any

import psutil
import ray

from serve_app.errors import SettingsError
from serve_app.serving import internals

_SECONDS_TO_EXIT = 3


def starts_local_ray(address: str | None) -> bool:
    try:
        return not ray.is_initialized() and not internals.finds_cluster(address)
    except ConnectionError as error:
        raise SettingsError(f"cannot reach a Ray cluster: {error}") from None


def connect(address: str | None = None, **options: Any) -> bool:
    """Join the cluster that Ray would join, or else start one on loopback and return True."""
    if ray.is_initialized():
        return False
    options.setdefault("logging_level", logging.WARNING)
    if starts_local_ray(address):
        earlier = set(psutil.Process().children())
        with internals.starting_on_loopback():
            ray.init(address="local", include_dashboard=False, **options)
        atexit.register(_stop_local_ray, set(psutil.Process().children()) - earlier)
        return True
    options.pop("_metrics_export_port", None)
    try:
        ray.init(address=address, **options)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise SettingsError(f"cannot reach a Ray cluster: {error}") from None
    return False


def _stop_local_ray(daemons: set[psutil.Process]) -> None:
    """Ray ends its daemons and leaves their children to notice, which can take them a while."""
    processes = list(daemons)
    for daemon in daemons:
        with suppress(psutil.Error):
            processes += daemon.children(recursive=True)
    ray.shutdown()
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs([p for p in processes if _is_running(p)], timeout=_SECONDS_TO_EXIT)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def cluster_has_gpu() -> bool:
    """Whether any node has a GPU, counting those that the autoscaler could add."""
    return any(node.get("GPU") for node in possible_nodes())


def present_nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def possible_nodes() -> list[dict[str, float]]:
    """The resources of each node when the cluster is at its largest."""
    unlimited = 1024
    planned = [
        resources
        for resources, count in internals.autoscaler_node_types()
        for _ in range(unlimited if count < 0 else min(count, unlimited))
    ]
    return max(present_nodes(), planned, key=_totals)


def _totals(nodes: list[dict[str, float]]) -> list[float]:
    return [sum(node.get(resource, 0) for node in nodes) for resource in ("GPU", "CPU")]
