"""Decides the CPUs and GPUs of each replica, and the most replicas that the cluster can hold."""

import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from serve_app.errors import SettingsError
from serve_app.settings.deployment import DeploymentSettings
from serve_app.settings.engine import EngineSettings

_REPLICAS_AN_INGRESS = 4
RANK_CPUS = 0.01
"""The CPUs reserved for a follower rank. It shares the leader's, but Ray refuses empty bundles."""

InUse = dict[str, tuple[float, float]]
"""Maps `CPU` and `GPU` to a node's total, and to the amount that is reserved."""

Claim = dict[str, float]
"""The resources that one actor or placement group bundle will reserve."""


@dataclass(frozen=True)
class Size:
    """The resources of one replica, and the limits on the number of replicas."""

    cpus: float
    gpus: int
    """This and `cpus` are for the replica's own process. Follower ranks need more."""
    max_replicas: int
    per_node: int = 1
    """The most replicas whose KV caches may share one node's memory."""


def size_replicas(
    engine: EngineSettings, deployment: DeploymentSettings, nodes: list[dict[str, float]]
) -> Size:
    """Return the size of the replicas for a cluster of `nodes`.

    Raise SettingsError if `min_replicas` do not fit, since Ray would wait for ever for them.
    """
    ranks = engine.ranks
    if engine.device == "cuda":
        return _on_gpus(deployment, [node for node in nodes if node.get("GPU")], ranks)
    return _on_cpus(deployment, [node["CPU"] for node in nodes if node.get("CPU")], ranks)


def left_free(nodes: list[dict[str, float]], in_use: list[InUse]) -> list[dict[str, float]]:
    """Return `nodes` without the CPUs and GPUs that are already in use.

    Planned nodes have no ids, so each entry of `in_use` is matched to a node by its size.
    """
    untouched = list(nodes)
    reduced = []
    for use in (use for use in in_use if any(held > 0 for _, held in use.values())):
        alike = (n for n in untouched if all(n.get(kind, 0) == use[kind][0] for kind in use))
        if (node := next(alike, None)) is not None:
            untouched.remove(node)
            reduced.append(node | {k: round(whole - held, 4) for k, (whole, held) in use.items()})
    return reduced + untouched


def beside(nodes: list[dict[str, float]], claims: Sequence[Claim]) -> list[dict[str, float]]:
    """Return `nodes` without the claimed CPUs and GPUs, each taken from the node that has most."""
    left = [dict(node) for node in nodes]
    for claim in claims if left else ():
        kind = "GPU" if claim.get("GPU") else "CPU"
        node = max(left, key=lambda node: node.get(kind, 0))
        for name in claim.keys() & {"CPU", "GPU"}:
            node[name] = max(round(node.get(name, 0) - claim[name], 4), 0)
    return left


def as_wished(
    settings: DeploymentSettings, nodes: list[dict[str, float]], *, more_may_come: bool
) -> list[dict[str, float]]:
    """Return the nodes that have the labels and custom resources that the settings ask for.

    If none has them, raise SettingsError. With `more_may_come`, return all nodes instead, since an
    autoscaler need not declare its nodes' labels and resources.
    """
    wanted = settings.resources | dict.fromkeys(settings.node_labels, 1.0)
    fitting = [node for node in nodes if all(node.get(n, 0) >= wanted[n] for n in wanted)]
    if wanted and not fitting and not more_may_come:
        raise SettingsError(
            f"no node has {' and '.join(wanted)}; "
            "check accelerator_type, node_labels and replica_resources against `ray status`"
        )
    return fitting or nodes


def ingresses_for(replicas: int) -> int:
    """Return the number of ingresses to run: one for every few replicas, and at most one a core.

    This machine's cores stand in for the head's. Outside Linux there is a single ingress.
    """
    most = (os.cpu_count() or 1) if sys.platform == "linux" else 1
    return min(math.ceil(replicas / _REPLICAS_AN_INGRESS), most)


def with_nodes_to_come(
    engine: EngineSettings, settings: DeploymentSettings, nodes: list[dict[str, float]]
) -> list[dict[str, float]]:
    """Return the usable `nodes`, plus an assumed node for each initial replica with no room."""
    ranks = engine.ranks
    kind = "GPU" if engine.device == "cuda" else "CPU"
    present = [node for node in nodes if node.get(kind)]
    coming = {"CPU": (settings.cpus_per_replica or 1) * ranks, "GPU": ranks if kind == "GPU" else 0}
    room = sum(node["GPU"] for node in present) // ranks if kind == "GPU" else len(present)
    return present + [coming] * (max(settings.min_replicas, 1) - int(room))


def _on_gpus(settings: DeploymentSettings, nodes: list[dict[str, float]], ranks: int) -> Size:
    gpus = int(sum(node["GPU"] for node in nodes))
    fewest = max(settings.min_replicas, 1)
    if gpus < fewest * ranks:
        remedy = "lower min_replicas, tensor_parallel or pipeline_parallel"
        raise SettingsError(
            f"device=cuda needs {fewest * ranks} GPU(s), {ranks} for each of {fewest} replica(s), "
            f"but Ray sees {gpus} free and can add none; {remedy if gpus else 'use device=cpu'}"
        )
    share = min(node.get("CPU", 0) / node["GPU"] for node in nodes)
    cpus = settings.cpus_per_replica or _round_down(min(share, 1))
    if cpus:
        _check_room(fewest, cpus, [node.get("CPU", 0) for node in nodes])
    return Size(cpus, 1, settings.max_replicas or gpus // ranks)


def _on_cpus(settings: DeploymentSettings, cores: list[float], ranks: int) -> Size:
    if not cores:
        raise SettingsError(
            "device=cpu needs a node with CPUs, but Ray sees none free and can add none; "
            "applications that share a node each need a cpus_per_replica"
        )
    most = settings.max_replicas or max(len(cores), settings.min_replicas)
    others = RANK_CPUS * (ranks - 1)
    share = min(cores) / math.ceil(most / len(cores))
    cpus = settings.cpus_per_replica or max(_round_down(share - others), RANK_CPUS)
    _check_room(max(settings.min_replicas, 1), cpus + others, cores)
    return Size(cpus, 0, most, min(most, _room(cpus + others, max(cores))))


def _check_room(replicas: int, cpus: float, cores: list[float]) -> None:
    room = sum(_room(cpus, count) for count in cores)
    if room < replicas:
        raise SettingsError(
            f"{replicas} replica(s) of {cpus:g} CPU(s) do not fit: the cluster has room for "
            f"{room}; lower min_replicas or cpus_per_replica"
        )


def _room(cpus: float, cores: float) -> int:
    """Return how many replicas of `cpus` CPUs fit on a node with `cores`."""
    return math.floor(round(cores / cpus, 6))


def _round_down(cpus: float) -> float:
    return math.floor(round(cpus * 100, 6)) / 100
