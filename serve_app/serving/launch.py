"""Starts Ray and Serve for the builder."""

import logging
import os
import socket
from dataclasses import dataclass, field
from typing import Any

import click
from ray import serve

from serve_app.errors import SettingsError
from serve_app.serving import internals
from serve_app.serving.cluster import connect
from serve_app.serving.logs import show_logs
from serve_app.settings.deployment import DeploymentSettings

SERVE_VARIABLES = {
    # Our handlers never block, so extra threads would only add hand-overs to every token.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    # On a CPU, whatever Ray spends on its own affairs is taken from the engine.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
    # A replica that is slow to tell its queue's length is busy, not lost.
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
    # Its requests are resumed elsewhere, so a hung replica is not worth waiting for.
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    # On a busy machine, a proxy takes longer to start than the 15 seconds that it would get.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH": "serve_app.serving.logs.hush_controller",
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "serve_app.serving.proxy.middlewares",
}
"""Given to Serve's controller, from which the proxy and the replicas inherit them."""

_LOCAL_VARIABLES = {
    "RAY_prestart_worker_first_driver": "0",  # Serve's workers need other variables.
    "RAY_enable_worker_prestart": "0",
    "RAY_object_spilling_threshold": "1",  # The store may be sized to be full.
}

QUIET = {"enable_access_log": False, "log_level": "WARNING"}
"""Serve's own logging. The HTTP application writes the one line that a request gets."""


@dataclass(frozen=True)
class Command:
    """A command line that runs the application, and owns this process."""

    app_name: str = "default"
    address: str | None = None
    ray_options: dict[str, Any] = field(default_factory=dict)


def serve_run_command() -> Command | None:
    """The `serve run` that is calling the builder, if one is.

    It starts Ray only after building, yet the builder must see the cluster's GPUs and choose the
    port. So we start Ray in its place, with the flags it was given.
    """
    context = click.get_current_context(silent=True)
    if context is None or "config_or_import_path" not in context.params:
        return None
    from ray.dashboard.modules.dashboard_sdk import parse_runtime_env_args

    flags = context.params
    runtime_env = parse_runtime_env_args(
        flags["runtime_env"], flags["runtime_env_json"], flags["working_dir"]
    )
    options = {"runtime_env": runtime_env, "_metrics_export_port": flags["metrics_export_port"]}
    return Command(flags["name"], flags["address"], {k: v for k, v in options.items() if v})


def take_over_output() -> None:
    """Show our own lines, and none of Serve's remarks on a start that is going well."""
    show_logs()
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)


def check_ports(settings: DeploymentSettings) -> None:
    _check_port("port", settings.host, settings.port)
    if settings.metrics_port:
        _check_port("metrics_port", "127.0.0.1", settings.metrics_port)


def join_cluster(settings: DeploymentSettings, command: Command | None, store: int | None) -> None:
    """If that means starting a Ray, its object store holds at least `store` bytes."""
    command = command or Command()
    options = {"_metrics_export_port": settings.metrics_port} | command.ray_options
    if store and store > internals.default_store_bytes():
        options["object_store_memory"] = store
    connect(command.address, _LOCAL_VARIABLES, namespace="serve", **options)


def _check_port(name: str, host: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise SettingsError(f"{name}: cannot listen on {host}:{port}: {cause}") from None


def start_serve(settings: DeploymentSettings) -> None:
    """Unless Serve itself is building us from a config file, which then says all of this."""
    if internals.is_driver():
        variables = {name: os.environ.get(name, value) for name, value in SERVE_VARIABLES.items()}
        variables["PYTHONWARNINGS"] = os.environ.get("PYTHONWARNINGS", "ignore::DeprecationWarning")
        variables["GPTJ_READER_TIMEOUT"] = str(settings.reader_timeout)
        serve.start(
            proxy_location="HeadOnly",
            http_options={"host": settings.host, "port": settings.port},
            controller_options={"runtime_env": {"env_vars": variables}},
            logging_config=QUIET,
        )
