"""Every use of Ray's private APIs and undocumented variables, but that of `worker_start`.

A test fails if Ray changes them.
"""

import os
import secrets
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import click
import psutil
import ray
from ray._private import node, ray_constants, ray_logging, services, state, utils, worker
from ray.core.generated import common_pb2, gcs_pb2
from ray.experimental import internal_kv
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

LOOPBACK = "127.0.0.1"
METRICS_PORT = "_metrics_export_port"
"""The name of the `ray.init` option that sets the port of Ray's own metrics."""
HEAD_RESOURCE = "node:__internal_head__"
WORKER_START = str(Path(__file__).with_name("worker_start.py"))
"""The script through which a local Ray starts its workers."""
_NAMESPACE = "gptj-serve"

LOCAL_VARIABLES = {
    # Ray's default niceness of 15 lets any other program starve a replica.
    "RAY_worker_niceness": "0",
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",  # The warning is false: we wait in a thread.
    "RAY_ROTATION_MAX_BYTES": "20000000",  # For each log file. Ray's default keeps 3 GB.
    "RAY_ROTATION_BACKUP_COUNT": "2",
    "RAY_event_stats_print_interval_ms": "21600000",  # By default Ray logs pages every minute.
    # On a CPU, the time of Ray's housekeeping is taken from the engine.
    "RAY_task_events_report_interval_ms": "0",  # Only the dashboard reads task events.
    "RAY_event_stats": "0",
    "RAY_raylet_report_resources_period_milliseconds": "500",
}

ONE_THREAD_VARIABLES = {
    # Our handlers never block, so extra threads would only add hand-overs to every token.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
}

SERVE_VARIABLES = {
    **ONE_THREAD_VARIABLES,
    # On a CPU, the time of Ray's housekeeping is taken from the engine.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
    # A hung replica is not worth waiting for, since its requests are resumed on another.
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    # On a busy machine, a proxy takes longer to start than the 15 seconds that it would get.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "1",  # A dead proxy is replaced after three checks.
    "RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH": "serve_app.cluster.logs.hush_controller",
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "serve_app.serving.proxy.middlewares",
}
"""Environment variables for Serve's controller. The proxy and the replicas inherit them."""

HAPROXY_VARIABLES = {
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    # How long streams may go on after HAProxy's configuration changes.
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "3600",
    # How long an idle ingress stays up after it has been replaced.
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "2",
    # After an update, an idle connection keeps the old configuration. Its next request reaches
    # Serve's fallback proxy only after three refused connections to each of the old ingresses.
    "RAY_SERVE_HAPROXY_RETRIES": "100",
    # Serve goes on sampling three gauges from HAProxy while it stops it, and logs a traceback.
    "RAY_SERVE_HAPROXY_METRICS_REPORT_INTERVAL_S": "inf",
}

LOCAL_SERVE_VARIABLES = {
    "RAY_prestart_worker_first_driver": "0",  # Serve's workers need a different environment.
    "RAY_enable_worker_prestart": "0",
    "RAY_object_spilling_threshold": "1",  # The store may be sized to just hold the weights.
}


def is_client_address(address: str | None) -> bool:
    """Return whether `ray.init(address)` would connect through Ray Client."""
    return (address or os.environ.get("RAY_ADDRESS", "")).startswith("ray://")


def finds_cluster(address: str | None) -> bool:
    """Return whether `ray.init(address)` would join a cluster rather than start one."""
    if address in (None, "auto"):
        address = services.get_ray_address_from_environment(address, None)  # type: ignore[arg-type]
    return address not in (None, "local")


@contextmanager
def starting_on_loopback() -> Iterator[None]:
    """Make a Ray that starts in this context listen on 127.0.0.1 and contact no other address.

    The dashboard process is left out. Even with the dashboard and usage statistics switched off, it
    would start and ask the cloud metadata addresses which provider it runs on. The autoscaler is
    left out too, since it has no nodes to add.
    """
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    ray_constants.SETUP_WORKER_FILENAME = WORKER_START
    start_dashboard = services.start_api_server
    start_monitor = node.Node.start_monitor
    start_process = services.start_ray_process
    services.start_api_server = lambda *_, **__: ("", None)
    node.Node.start_monitor = lambda self: None  # type: ignore[method-assign]
    services.start_ray_process = lambda command, *rest, **named: start_process(
        list(map(_with_quiet_agent, command)), *rest, **named
    )
    try:
        yield
    finally:
        services.start_api_server = start_dashboard
        services.start_ray_process = start_process
        node.Node.start_monitor = start_monitor  # type: ignore[method-assign]


def _with_quiet_agent(argument: str) -> str:
    """Silence the node's agent, which logs a traceback every second if there is no dashboard."""
    flag = "--dashboard_agent_command="
    return argument.replace(flag, f"{flag}env RAY_LOGGER_LEVEL=critical ")


def default_store_bytes() -> int:
    return int(utils.resolve_object_store_memory(utils.estimate_available_memory()))


def keep_replica_on_loopback() -> None:
    """On a loopback Ray, make this Serve replica's gRPC port listen on loopback too.

    Call this from a deployment's constructor. Serve opens the port just after, and would otherwise
    do so on every interface.
    """
    module: Any = sys.modules.get("ray.serve._private.replica")
    if module and ray.util.get_node_ip_address() == LOOPBACK:
        add_port = module.add_port_to_grpc_server
        module.add_port_to_grpc_server = lambda server, _: add_port(server, f"{LOOPBACK}:0")


def pace_ray_data(seconds: float) -> None:
    """Set how long Ray Data's scheduler, a busy loop in this process, waits between rounds."""
    from ray.data._internal.execution import streaming_executor_state

    streaming_executor_state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S = seconds


def give_ray_data_actors_values() -> None:
    """Make Ray Data pass its actors values rather than object references.

    Ray logs an error whenever a restartable actor's constructor is given a reference.
    """
    from ray.data._internal.execution.operators.actor_pool_map_operator import ActorPoolMapOperator

    operator: Any = ActorPoolMapOperator
    operator._data_context_ref = property(lambda self: self.data_context)
    operator._map_transformer_ref = property(lambda self: self._map_transformer)


def serve_run_flags() -> dict[str, Any] | None:
    """Return the flags of the `serve run` that is calling, or None if the caller is not that.

    The flags for the runtime environment are parsed into one `runtime_env`.
    """
    context = click.get_current_context(silent=True)
    if context is None or "config_or_import_path" not in context.params:
        return None
    from ray.dashboard.modules.dashboard_sdk import parse_runtime_env_args

    given = (context.params[name] for name in ("runtime_env", "runtime_env_json", "working_dir"))
    return context.params | {"runtime_env": parse_runtime_env_args(*given)}


def delete_application(name: str, *, wait: bool) -> None:
    from ray import serve

    serve.delete(name, _blocking=wait)


def instead_of_shutdown(leave: Callable[[], None]) -> None:
    """Replace `serve.shutdown` with `leave`.

    `serve run` calls it on exit, and the original deletes every application on the cluster.
    """
    from ray import serve

    serve.shutdown = leave


def ask_controller(method: str, *arguments: object) -> Any:
    """Call a method of Serve's controller. Return an ObjectRef, or None if Serve is not running."""
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    return client and getattr(client._controller, method).remote(*arguments)


def serve_details() -> dict[str, Any] | None:
    """Return the details that Serve's REST API would give, without needing the dashboard."""
    asked = ask_controller("get_serve_instance_details")
    return dict(ray.get(asked)) if asked else None


def proxy_address() -> tuple[str | None, int]:
    """Return the running Serve's host and port, which `serve_details` omits at their defaults."""
    options = ray.get(ask_controller("get_http_config"))
    return options.host, options.port


def proxy_is_haproxy() -> bool:
    """Return whether the running Serve uses HAProxy as its HTTP proxy."""
    return bool(ray.get(ask_controller("__ray_call__", attrgetter("_ha_proxy_enabled"))))


def ask_for_deployment(app_name: str, name: str) -> Any:
    """Return an ObjectRef of a deployment's target config, or None if Serve is not running.

    The ObjectRef holds None if there is no such deployment.
    """
    from ray.serve._private.common import DeploymentID

    return ask_controller("get_deployment_config", DeploymentID(name, app_name))


def deferred_application_class() -> Any:
    """Return a subclass of `serve.Application` that is bound only when Serve deploys it.

    Serve's `build_app` is the first to know the application's name and its other deployments. Once
    in each such build, this calls the class method `bind_all(app_name, deferred, others)`, with the
    application's deferred parts and its ordinary deployments. That returns a bound application for
    each deferred part.
    """
    from ray import serve
    from ray.dag.py_obj_scanner import _PyObjScanner
    from ray.serve._private.build_app import build_app

    class Deferred(serve.Application):
        bind_all: Any
        _ingress_request_router = None
        _build: object = None
        _bound: Any = None

        def __init__(self) -> None:
            pass

        @property
        def _bound_deployment(self) -> Any:  # type: ignore[override]
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            build = next((f.f_locals for f in frames if f.f_code is build_app.__code__), {})
            if "handles" not in build:  # Serve is only looking at the class and the name so far.
                return serve.deployment(name="Deferred")(type("Deferred", (), {}))
            if self._build is not build["handles"]:
                parts = list({id(part): part for part in walk(build["app"])}.values())
                deferred = [part for part in parts if isinstance(part, Deferred)]
                others = [part._bound_deployment for part in parts if part not in deferred]
                bound = self.bind_all(build["name"], deferred, others)
                for part, application in zip(deferred, bound, strict=True):
                    part._build, part._bound = build["handles"], application._bound_deployment
            return self._bound

    def walk(application: Any) -> Iterator[Any]:
        yield application
        if not isinstance(application, Deferred):
            bound = application._bound_deployment
            scanner: Any = _PyObjScanner(source_type=serve.Application)
            children = list(scanner.find_nodes((bound.init_args, bound.init_kwargs)))
            scanner.clear()
            for child in children:
                yield from walk(child)

    return Deferred


def deployment_options(deployment: Any) -> dict[str, Any]:
    """Return a deployment's replica counts and resources, under the keys of a Serve config file."""
    config = deployment._deployment_config
    return {
        "num_replicas": config.num_replicas,
        "autoscaling_config": config.autoscaling_config and dict(config.autoscaling_config),
        "ray_actor_options": deployment.ray_actor_options,
        "placement_group_bundles": deployment._replica_config.placement_group_bundles,
    }


def application_being_built() -> str | None:
    """Return the application's name if Serve is building it from a config file, or else None."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "build_serve_application":
            return str(frame.f_locals["name"])
    return None


@cache
def own_handle() -> Any:
    """Return a handle to the deployment that this replica belongs to.

    `serve.get_deployment_handle` would record that the deployment depends on itself.
    """
    from ray import serve
    from ray.serve.handle import DeploymentHandle

    context = serve.get_replica_context()
    return DeploymentHandle(context.deployment, context.app_name)


def pin_version(deployment: Any, version: str) -> Any:
    """Fix a deployment's code version, so that its replicas restart only when `version` changes.

    Serve would otherwise restart them at every deployment.
    """
    from ray.serve._private.config import DeploymentConfig

    class Pinned(DeploymentConfig):
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, version if name == "version" else value)

    deployment._deployment_config.__class__ = Pinned
    return deployment


def job_is_running(job_id: str) -> bool:
    return any(job["JobID"] == job_id and not job["IsDead"] for job in state.jobs())


def free_resources() -> dict[str, dict[str, float]]:
    """Return each node's unreserved resources, by node id."""
    found: dict[str, dict[str, float]] = state.available_resources_per_node()
    return found


def here_if_possible() -> NodeAffinitySchedulingStrategy:
    """Return a scheduling strategy that prefers this node, and uses another if this one is full."""
    here = ray.get_runtime_context().get_node_id()
    return NodeAffinitySchedulingStrategy(here, soft=True, _spill_on_unavailable=True)


def call_replica(replica: Any, method: str, *arguments: object, stream: bool = False) -> Any:
    """Call a method of a router's `RunningReplica` directly, even if Serve is retiring it."""
    from ray.serve.request_router import PendingRequest

    return replica.try_send_request(
        PendingRequest(list(arguments), {}, _request_metadata(method, stream)), with_rejection=False
    )


def _request_metadata(method: str, stream: bool) -> Any:
    from ray.serve._private.common import RequestMetadata

    name = secrets.token_hex(8)
    return RequestMetadata(name, name, call_method=method, is_streaming=stream)


def uses_tls() -> bool:
    """Return whether Ray encrypts the calls between its processes."""
    return os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true")


def keep_every_log_line() -> None:
    """Stop Ray from merging similar log lines of different processes, such as two ingresses."""
    ray_logging.RAY_DEDUP_LOGS = False  # type: ignore[attr-defined]


def is_driver() -> bool:
    return bool(worker.global_worker.mode == ray.SCRIPT_MODE)


def autoscaling_config_file() -> Path | None:
    """Return the cluster file of this cluster's autoscaler, if that runs on this machine.

    Ray publishes nothing about the nodes that it could add, so the path is read from the
    autoscaler's command line.
    """
    session = ray.get_runtime_context().get_session_name()
    flag = "--autoscaling-config="
    for process in psutil.process_iter(["cmdline"]):
        arguments = process.info["cmdline"] or []
        if any(word.startswith("--logs-dir=") and session in word for word in arguments):
            for word in arguments:
                if word.startswith(flag):
                    return Path(word.removeprefix(flag)).expanduser()
    return None


def memory_kills(*, anyones: bool) -> int:
    """Return how many of this job's actors Ray has killed because their node was short of memory.

    With `anyones`, count the workers of every job instead, which includes actors that Ray keeps
    restarting.
    """
    if anyones:
        table = state.state._connect_and_get_accessor().get_worker_table()
        workers = map(vars(gcs_pb2)["WorkerTableData"].FromString, table)
        return sum(one.exit_type == vars(common_pb2)["NODE_OUT_OF_MEMORY"] for one in workers)
    actors = state.actors(job_id=worker.global_worker.current_job_id)
    return sum(actor["DeathCause"].HasField("oom_context") for actor in actors.values())


def put_note(key: str, text: str) -> None:
    """Store a string in the cluster's key-value store, which needs no actor of our own."""
    internal_kv._internal_kv_put(key, text, namespace=_NAMESPACE)


def get_note(key: str) -> str | None:
    note = internal_kv._internal_kv_get(key, namespace=_NAMESPACE)
    return None if note is None else note.decode()
