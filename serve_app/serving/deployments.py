"""Binds the Replica and Ingress deployments, with their resources and Serve's options."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ray import serve
from ray.serve.config import RequestRouterConfig

from serve_app.cluster import connection, sizing
from serve_app.cluster.head import ON_THE_HEAD
from serve_app.cluster.ranks import bundles
from serve_app.cluster.ray_compat import autoscaling_config_file, pin_version
from serve_app.cluster.sizing import Claim, InUse, Size
from serve_app.errors import SettingsError
from serve_app.serving.autoscaling import autoscaling_config
from serve_app.serving.dispatch.membership import MembershipRouter
from serve_app.serving.fleet import INGRESS, REPLICA, ReplicaConfig
from serve_app.serving.ingress import Ingress
from serve_app.serving.launcher.notes import StartNotes
from serve_app.serving.launcher.start import QUIET
from serve_app.serving.launcher.tenancy import Tenancy
from serve_app.serving.replica import Replica
from serve_app.serving.weights import Weights
from serve_app.settings.api import ApiSettings
from serve_app.settings.deployment import DeploymentSettings
from serve_app.settings.engine import LARGEST_BATCH_SIZE, EngineSettings

_COMMON: dict[str, Any] = {
    "graceful_shutdown_wait_loop_s": 0.2,
    "health_check_period_s": 1,
    "logging_config": QUIET,
}
_SPARE_CONNECTIONS = 1024
_IDLE_CONNECTIONS = 8192
_FAILED_CHECKS = 3
"""The number of failed health checks after which Serve replaces a replica."""


class Placement(NamedTuple):
    """The resources of each replica, and how many replicas the cluster has room for."""

    size: Size
    others_use: list[InUse]
    """The resources that other applications held when this one was first deployed."""
    has_spare_room: bool
    """Whether an update can start a replica before it stops one."""


def others_use(models: Sequence[Tenancy], *, is_deployed: bool = False) -> list[InUse]:
    """Return the resources that other applications hold, given this application's models.

    Ray does not say who holds what. So an application that is already deployed reuses the answer
    from its first deployment, or failing that assumes that it has the cluster to itself.
    """
    for model in models:
        if model.earlier:
            return model.earlier["others_use"]
    is_deployed = is_deployed or any(model.updating for model in models)
    return [] if is_deployed else connection.resources_in_use()


def place(
    engine: EngineSettings,
    settings: DeploymentSettings,
    tenancy: Tenancy,
    others_use: list[InUse],
    claims: Sequence[Claim] = (),
    sharers: int = 1,
) -> Placement:
    """Size the replicas to the resources that other applications leave free.

    `claims` are the resources that this application's other deployments need. `sharers` is the
    number of models, this one included, that divide the remaining CPUs equally.
    """
    earlier = tenancy.earlier
    unseen = connection.autoscaler_is_out_of_sight()
    nodes = sizing.beside(sizing.left_free(connection.possible_nodes(), others_use), claims)
    nodes = [node | {"CPU": node.get("CPU", 0) / sharers} for node in nodes]
    nodes = sizing.as_wished(
        settings, nodes, more_may_come=unseen or bool(autoscaling_config_file())
    )
    if unseen:
        nodes = sizing.with_nodes_to_come(engine, settings, nodes)
    size = sizing.size_replicas(engine, settings, nodes)

    def fit(replicas: int, cpus: float) -> bool:
        wanted = settings.but(min_replicas=replicas, cpus_per_replica=cpus)
        try:
            return bool(sizing.size_replicas(engine, wanted, nodes))
        except SettingsError:
            return False

    # Changing the core count restarts the replicas, so an update keeps it while it still fits.
    keeps = earlier and not settings.cpus_per_replica and fit(size.max_replicas, earlier["cpus"])
    size = replace(size, cpus=earlier["cpus"]) if earlier and keeps else size
    return Placement(size, others_use, fit(size.max_replicas + 1, size.cpus))


def replicas_of(
    weights: Weights,
    engine: EngineSettings,
    settings: DeploymentSettings,
    placement: Placement,
    notes: StartNotes,
    name: str = REPLICA,
    runtime_env: dict[str, Any] | None = None,
) -> serve.Application:
    """Bind the autoscaled Replica deployment."""
    size = placement.size
    router: Any = MembershipRouter  # Ray's annotation of the argument is wrong.
    config = ReplicaConfig(
        model=weights.fingerprint,
        stall_timeout=settings.stall_timeout,
        stream_rate=settings.stream_rate,
        cpus=size.cpus,
        others_use=placement.others_use,
    )
    deployment = serve.deployment(
        Replica,
        name=name,
        user_config=config,
        autoscaling_config=autoscaling_config(settings, size.max_replicas),
        request_router_config=RequestRouterConfig(request_router_class=router),
        max_ongoing_requests=_SPARE_CONNECTIONS,  # Each ingress has at most two calls open.
        health_check_timeout_s=settings.silence_timeout / _FAILED_CHECKS,
        graceful_shutdown_timeout_s=settings.drain_timeout,
        # Serve would wait for ever to start a surge replica that the cluster has no room for.
        max_surge_percent=20 if placement.has_spare_room else 0,
        **_resources(engine, settings, size, runtime_env),
        **_COMMON,
    )
    replicas: serve.Application = pin_version(deployment, weights.fingerprint).bind(
        weights, engine.device, size, notes
    )
    return replicas


def _resources(
    engine: EngineSettings,
    settings: DeploymentSettings,
    size: Size,
    runtime_env: dict[str, Any] | None,
) -> dict[str, Any]:
    """Return Serve's resource options for a replica: one actor, or a bundle for each rank."""
    actor: dict[str, Any] = {"num_cpus": size.cpus, "num_gpus": size.gpus}
    actor |= {"runtime_env": runtime_env} if runtime_env else {}
    if engine.ranks == 1:
        wishes = {"resources": settings.resources, "label_selector": settings.labels}
        return {"ray_actor_options": actor | {name: wish for name, wish in wishes.items() if wish}}
    own = {name: count for name, count in (("CPU", size.cpus), ("GPU", size.gpus)) if count}
    accelerators = settings.but(replica_resources=()).resources
    ranks = [bundle | accelerators for bundle in bundles(engine, own | settings.resources)]
    group: dict[str, Any] = {"placement_group_bundles": ranks, "placement_group_strategy": "PACK"}
    if settings.labels:
        group["placement_group_bundle_label_selector"] = [settings.labels] * len(ranks)
    return {"ray_actor_options": actor, **group}


def ingress_of(
    weights: Weights,
    replicas: serve.Application,
    api: ApiSettings,
    settings: DeploymentSettings,
    notes: StartNotes,
    *,
    most_replicas: int,
    listens: bool = False,
    has_routes: bool = True,
    name: str = INGRESS,
    runtime_env: dict[str, Any] | None = None,
) -> serve.Application:
    """Bind the Ingress deployment in front of `replicas`.

    If `listens`, each ingress runs its own HTTP server instead of sitting behind Serve's proxy.
    Without `has_routes`, it answers only Serve handles.
    """
    in_flight = settings.queue_limit(LARGEST_BATCH_SIZE) * most_replicas + _SPARE_CONNECTIONS
    connections = in_flight + _IDLE_CONNECTIONS if listens else 0
    application: serve.Application = serve.deployment(
        serve.ingress()(Ingress) if has_routes else Ingress,
        name=name,
        user_config=notes.key,
        ray_actor_options=ON_THE_HEAD | ({"runtime_env": runtime_env} if runtime_env else {}),
        num_replicas=settings.ingress_replicas or sizing.ingresses_for(most_replicas),
        # The ingress refuses excess work itself. Serve's limit only catches a flood beyond that.
        max_ongoing_requests=in_flight,
        max_queued_requests=_SPARE_CONNECTIONS,
        backpressure_config={"status_code": 429, "retry_after_s": 1},
        graceful_shutdown_timeout_s=settings.drain_timeout,
        max_surge_percent=100,
        **_COMMON,
    ).bind(weights, replicas, api, settings, notes, connections)
    return application
