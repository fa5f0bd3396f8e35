"""Everything we need of Ray that has no public switch. Check this file when Ray is upgraded."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._private import ray_constants, services, state, worker
from ray.experimental import internal_kv

LOOPBACK = "127.0.0.1"
_NAMESPACE = "gptj-serve"


def finds_cluster(address: str | None) -> bool:
    """Whether `ray.init(address)` would join a cluster, as opposed to starting one."""
    if address in (None, "auto"):
        address = services.get_ray_address_from_environment(address, None)  # type: ignore[arg-type]
    return address not in (None, "local")


@contextmanager
def starting_on_loopback() -> Iterator[None]:
    """A Ray started in here listens on 127.0.0.1 and contacts nothing else.

    The dashboard process is left out: even when it is switched off, and usage statistics too, it
    starts, and asks the cloud metadata addresses which provider it runs on.
    """
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    start_dashboard = services.start_api_server
    services.start_api_server = lambda *_, **__: ("", None)
    try:
        yield
    finally:
        services.start_api_server = start_dashboard


def keep_replica_on_loopback() -> None:
    """Call from a deployment's constructor, after which Serve opens a port on every interface."""
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == LOOPBACK:
        module: Any = replica
        add_port = module.add_port_to_grpc_server
        module.add_port_to_grpc_server = lambda server, _: add_port(server, f"{LOOPBACK}:0")


def is_driver() -> bool:
    return bool(worker.global_worker.mode == ray.SCRIPT_MODE)


def autoscaler_node_types() -> list[tuple[dict[str, float], int]]:
    """The resources and largest count (-1 for any) of each kind of node that could be added."""
    config = state.state.get_cluster_config()
    groups = config.node_group_configs if config else []
    return [(dict(group.resources), group.max_count) for group in groups if group.max_count]


def put_note(key: str, text: str) -> None:
    """Leave a line in the cluster's own key-value store, which costs no process."""
    internal_kv._internal_kv_put(key, text, namespace=_NAMESPACE)


def get_note(key: str) -> str | None:
    note = internal_kv._internal_kv_get(key, namespace=_NAMESPACE)
    return None if note is None else note.decode()
