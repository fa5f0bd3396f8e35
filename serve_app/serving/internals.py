"""Everything we need of Ray that has no public switch. Check this file when Ray is upgraded."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private import ray_constants, services, state, utils, worker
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


def default_store_bytes() -> int:
    return int(utils.resolve_object_store_memory(utils.estimate_available_memory()))


def keep_replica_on_loopback() -> None:
    """Call from a deployment's constructor, after which Serve opens a port on every interface."""
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == LOOPBACK:
        module: Any = replica
        add_port = module.add_port_to_grpc_server
        module.add_port_to_grpc_server = lambda server, _: add_port(server, f"{LOOPBACK}:0")


def pace_ray_data(seconds: float) -> None:
    """How long Ray Data's scheduler, a busy loop in this process, waits between its rounds."""
    from ray.data._internal.execution import streaming_executor_state

    streaming_executor_state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S = seconds


def is_driver() -> bool:
    return bool(worker.global_worker.mode == ray.SCRIPT_MODE)


def autoscaling_config_file() -> Path | None:
    """What this cluster's autoscaler was started with, if it runs on this machine.

    Ray publishes nothing about the nodes that it could add, so its command line has to tell.
    """
    session, flag = ray.get_runtime_context().get_session_name(), "--autoscaling-config="
    for process in psutil.process_iter(["cmdline"]):
        arguments = process.info["cmdline"] or []
        if any(word.startswith("--logs-dir=") and session in word for word in arguments):
            for word in arguments:
                if word.startswith(flag):
                    return Path(word.removeprefix(flag)).expanduser()
    return None


def memory_kills() -> int:
    """How many of this job's actors Ray has killed because their node was short of memory."""
    actors = state.actors(job_id=worker.global_worker.current_job_id)
    return sum(actor["DeathCause"].HasField("oom_context") for actor in actors.values())


def put_note(key: str, text: str) -> None:
    """Leave a line in the cluster's own key-value store, which costs no process."""
    internal_kv._internal_kv_put(key, text, namespace=_NAMESPACE)


def get_note(key: str) -> str | None:
    note = internal_kv._internal_kv_get(key, namespace=_NAMESPACE)
    return None if note is None else note.decode()
