"""Starts or joins a Ray cluster, and reports its nodes' resources."""

import atexit
import logging
import os
import signal
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import psutil
import ray
import yaml

from serve_app.cluster import ray_compat
from serve_app.cluster.sizing import InUse
from serve_app.errors import SettingsError

_SECONDS_TO_EXIT = 3
_DEFAULT_WORKERS = 2  # Ray's default for a cluster file with no max_workers.
_MOST_WORKERS = 1024


def starts_local_ray(address: str | None) -> bool:
    """Return whether `connect(address)` would start a new Ray on this machine."""
    try:
        return not ray.is_initialized() and not ray_compat.finds_cluster(address)
    except ConnectionError as error:
        raise SettingsError(f"cannot reach a Ray cluster: {error}") from None


def connect(address: str | None, variables: Mapping[str, str] = {}, **options: Any) -> None:
    """Join the cluster that `ray.init` would join, or else start Ray on loopback.

    `variables` are environment variables for a Ray that is started here, unless already set.
    """
    if ray.is_initialized():
        return
    options.setdefault("logging_level", logging.WARNING)
    if starts_local_ray(address):
        os.environ.update({**ray_compat.LOCAL_VARIABLES, **variables, **os.environ})
        earlier = set(psutil.Process().children())
        with ray_compat.starting_on_loopback():
            ray.init(address="local", include_dashboard=False, **options)
        atexit.register(_stop_local_ray, set(psutil.Process().children()) - earlier)
        return
    options.pop(ray_compat.METRICS_PORT, None)
    try:
        ray.init(address=address, **options)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise SettingsError(f"cannot reach a Ray cluster: {error}") from None


def _stop_local_ray(daemons: set[psutil.Process]) -> None:
    """Shut Ray down and kill its daemons' children, which would otherwise be slow to exit."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # Another Ctrl-C would leave Ray running.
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


def has_gpu(nodes: list[dict[str, float]]) -> bool:
    return any(node.get("GPU") for node in nodes)


def autoscaler_is_out_of_sight() -> bool:
    """Return whether the cluster may have an autoscaler whose configuration we cannot read.

    KubeRay applies a Serve config file as soon as the head is up, perhaps before any worker is, and
    its autoscaler runs in another container.
    """
    return not (ray_compat.is_driver() or ray_compat.autoscaling_config_file())


def present_nodes() -> list[dict[str, float]]:
    """Return the resources and labels of each live node."""
    return [_labelled(node["Resources"], node["Labels"]) for node in ray.nodes() if node["Alive"]]


def resources_in_use() -> list[InUse]:
    """Return the total and reserved CPUs and GPUs of each live node."""
    free = ray_compat.free_resources()
    return [
        {kind: (whole, whole - left.get(kind, 0)) for kind, whole in _countable(node["Resources"])}
        for node in ray.nodes()
        if node["Alive"] and (left := free.get(node["NodeID"])) is not None
    ]


def _countable(resources: dict[str, float]) -> list[tuple[str, float]]:
    return [(kind, resources.get(kind, 0)) for kind in ("CPU", "GPU")]


def _labelled(resources: dict[str, float], labels: dict[str, str]) -> dict[str, float]:
    """Return a node's resources, with each label added as a resource named `key=value`."""
    return resources | {f"{key}={value}": 1.0 for key, value in labels.items()}


def possible_nodes() -> list[dict[str, float]]:
    """Return the resources of each node when the autoscaler has added all that it may."""
    planned = []
    if file := ray_compat.autoscaling_config_file():
        with suppress(OSError):  # The file may belong to another user.
            planned = planned_nodes(yaml.safe_load(file.read_bytes()))
    return max(present_nodes(), planned, key=_totals)


def planned_nodes(config: dict[str, Any]) -> list[dict[str, float]]:
    """Return the resources of a cluster file's head, and of as many workers as it allows.

    The workers with the most GPUs, and then the most CPUs, are taken first.
    """
    kinds = config.get("available_node_types", {})
    head = config.get("head_node_type")
    most = min(config.get("max_workers", _DEFAULT_WORKERS), _MOST_WORKERS)
    workers = [
        _labelled(kind.get("resources", {}), kind.get("labels", {}))
        for name, kind in kinds.items()
        for _ in range(min(kind.get("max_workers", 0 if name == head else most), most))
    ]
    workers.sort(key=lambda node: _totals([node]), reverse=True)
    return [kinds.get(head, {}).get("resources", {}), *workers[:most]]


def _totals(nodes: list[dict[str, float]]) -> list[float]:
    return [sum(node.get(resource, 0) for node in nodes) for resource in ("GPU", "CPU")]
