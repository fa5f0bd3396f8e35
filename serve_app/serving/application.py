"""`app`, the builder that `serve run serve_app:app key=value` calls."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig

from serve_app.cluster import connection
from serve_app.cluster.preflight import StorePlan, check_start, plan_store
from serve_app.cluster.ranks import bundles
from serve_app.cluster.ray_compat import HEAD_RESOURCE
from serve_app.cluster.sizing import Size, ingresses_for, size_replicas, with_nodes_to_come
from serve_app.errors import GptjError
from serve_app.model.config import ModelConfig
from serve_app.serving.autoscaling import autoscaling_config
from serve_app.serving.dispatch.membership import MembershipRouter
from serve_app.serving.fleet import REPLICA, WEIGHTS
from serve_app.serving.ingress import Ingress
from serve_app.serving.launcher import start
from serve_app.serving.launcher.notes import StartNotes
from serve_app.serving.launcher.process import Launcher, warn_if_exposed
from serve_app.serving.replica import Replica
from serve_app.serving.weight_owner import WeightOwner
from serve_app.settings.deployment import DeploymentSettings
from serve_app.settings.engine import EngineSettings
from serve_app.settings.load import load_settings
from serve_app.settings.resolve import public_name, resolve

logger = logging.getLogger(__name__)

_COMMON: dict[str, Any] = {
    "graceful_shutdown_wait_loop_s": 0.2,
    "logging_config": start.QUIET,
}
# The autoscaler never removes the head, and on 2 cores the engine needs both.
_ON_THE_HEAD = {"num_cpus": 0, "resources": {HEAD_RESOURCE: 0.001}}
_SPARE_CONNECTIONS = 1024
_IDLE_CONNECTIONS = 8192
_LISTENING: set[int] = set()
"""Ports of this process's own ingresses. `serve run --reload` builds again, with Ray running."""


def app(arguments: Mapping[str, Any]) -> serve.Application:
    """Build the application from settings, given here or as GPTJ_* variables."""
    command = start.serve_run_command()
    try:
        return build(arguments, command)
    except GptjError as error:
        if command is None:
            raise
        raise SystemExit(f"error: {error}") from None


def build(arguments: Mapping[str, Any], command: start.Command | None) -> serve.Application:
    """With a `command`, this process also reports the start and drains on a signal."""
    engine, api, settings = load_settings(arguments)
    warn_if_exposed(settings.host, api.api_key)
    local, store = connection.starts_local_ray(command.address if command else None), StorePlan()
    if command:
        start.take_over_output()
    if local:
        start.check_ports(settings)
        engine, config, _ = outlook = check_start(engine)
        store = plan_store(outlook, settings.max_replicas or max(settings.min_replicas, 1))
        logger.info("Starting Ray, to serve %s", _summary(engine, config))
    start.join_cluster(settings, command, store.size)
    nodes = connection.possible_nodes()
    engine = resolve(engine, gpu=connection.has_gpu(nodes))
    if not local:
        logger.info("Deploying %s", _summary(engine, None))
    if connection.autoscaler_is_out_of_sight():
        nodes = with_nodes_to_come(engine, settings, nodes)
    size = size_replicas(engine, settings, nodes)
    notes = StartNotes()
    if command:
        Launcher(command.app_name, notes, settings, owns_ray=local).start()
    weights: Any
    if local:
        # A plain actor converts while Serve is still starting.
        weights = ray.remote(WeightOwner).options(
            **_ON_THE_HEAD, max_restarts=-1, max_task_retries=-1
        )
        weights = weights.remote(engine, Path.cwd(), notes, store.packed)
    else:
        weights = serve.deployment(
            WeightOwner,
            name=WEIGHTS,
            ray_actor_options=_ON_THE_HEAD,
            health_check_period_s=5,
            **_COMMON,
        ).bind(engine, Path.cwd(), notes)
    if start.start_serve(settings, command, owns_ray=local):
        _LISTENING.add(settings.port)

    replicas = serve.deployment(
        Replica, name=REPLICA, **_replica_options(engine, settings, size), **_COMMON
    ).bind(weights, engine.device, settings, size, notes)
    in_flight = settings.max_queue * size.max_replicas + _SPARE_CONNECTIONS
    connections = in_flight + _IDLE_CONNECTIONS if settings.port in _LISTENING else 0
    application: serve.Application = serve.deployment(
        serve.ingress()(Ingress),
        ray_actor_options=_ON_THE_HEAD,
        # The ingress refuses excess work itself. Serve's limit only catches a flood beyond that.
        num_replicas=settings.ingress_replicas or ingresses_for(size.max_replicas),
        max_ongoing_requests=in_flight,
        max_queued_requests=_SPARE_CONNECTIONS,
        backpressure_config={"status_code": 429, "retry_after_s": 1},
        health_check_period_s=5,
        graceful_shutdown_timeout_s=settings.drain_timeout,
        **_COMMON,
    ).bind(weights, replicas, api, settings, notes, connections)
    return application


def _summary(engine: EngineSettings, config: ModelConfig | None) -> str:
    size = f" ({config.parameters / 1e6:,.0f}M parameters)" if config else ""
    return f"{public_name(str(engine.model))}{size} on {engine.device}"


def _replica_options(
    engine: EngineSettings, settings: DeploymentSettings, size: Size
) -> dict[str, Any]:
    router: Any = MembershipRouter  # Ray's annotation of the argument is wrong.
    options: dict[str, Any] = {
        "ray_actor_options": {"num_cpus": size.cpus, "num_gpus": size.gpus},
        "autoscaling_config": autoscaling_config(settings, size.max_replicas),
        "request_router_config": RequestRouterConfig(request_router_class=router),
        "max_ongoing_requests": _SPARE_CONNECTIONS,  # Each ingress has a feed and one batch.
        "health_check_period_s": 1,
        "graceful_shutdown_timeout_s": settings.drain_timeout,
    }
    if engine.ranks > 1:
        own = {name: count for name, count in (("CPU", size.cpus), ("GPU", size.gpus)) if count}
        options["placement_group_bundles"] = bundles(engine, own)
        options["placement_group_strategy"] = "PACK"
    return options
