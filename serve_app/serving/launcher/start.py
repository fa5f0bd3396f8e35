"""Starts Ray and Serve for the builder."""

import logging
import os
import socket
from dataclasses import dataclass, field
from typing import Any

from ray import serve

from serve_app.cluster import ray_compat
from serve_app.cluster.connection import connect
from serve_app.cluster.logs import show_logs
from serve_app.errors import SettingsError
from serve_app.settings.deployment import DeploymentSettings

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
    flags = ray_compat.serve_run_flags()
    if flags is None:
        return None
    options = {
        "runtime_env": flags["runtime_env"],
        ray_compat.METRICS_PORT: flags["metrics_export_port"],
    }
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
    options = {ray_compat.METRICS_PORT: settings.metrics_port} | command.ray_options
    if store and store > ray_compat.default_store_bytes():
        options["object_store_memory"] = store
    connect(command.address, ray_compat.LOCAL_SERVE_VARIABLES, namespace="serve", **options)


def _check_port(name: str, host: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise SettingsError(f"{name}: cannot listen on {host}:{port}: {cause}") from None


def start_serve(settings: DeploymentSettings) -> None:
    """Unless Serve itself is building us from a config file, which then says all of this."""
    if ray_compat.is_driver():
        variables = {
            name: os.environ.get(name, value) for name, value in ray_compat.SERVE_VARIABLES.items()
        }
        variables["PYTHONWARNINGS"] = os.environ.get("PYTHONWARNINGS", "ignore::DeprecationWarning")
        variables["GPTJ_READER_TIMEOUT"] = str(settings.reader_timeout)
        serve.start(
            proxy_location="HeadOnly",
            http_options={"host": settings.host, "port": settings.port},
            controller_options={"runtime_env": {"env_vars": variables}},
            logging_config=QUIET,
        )
