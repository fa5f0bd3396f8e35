"""`deployment`, which makes a model one part of someone else's Serve application."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, count
from typing import Any, NamedTuple

import ray
from ray import serve

from serve_app.checkpoints.sources.commits import begin_start
from serve_app.cluster import connection, head, ray_compat
from serve_app.cluster.sizing import RANK_CPUS, Claim, InUse
from serve_app.errors import SettingsError
from serve_app.serving import deployments
from serve_app.serving.launcher import start
from serve_app.serving.launcher.notes import StartNotes
from serve_app.serving.launcher.tenancy import Tenancy
from serve_app.serving.weights import Weights, make_recipe
from serve_app.settings.api import ApiSettings
from serve_app.settings.deployment import HTTP_SETTINGS, DeploymentSettings
from serve_app.settings.engine import EngineSettings
from serve_app.settings.load import load_settings
from serve_app.settings.resolve import resolve

_HANDLE_SETTINGS = {"served_names", "lenient", "max_body_bytes", "request_deadline"}
"""The settings of the HTTP layer that also apply to calls through a handle."""
_HTTP_ONLY = {*HTTP_SETTINGS, *ApiSettings.model_fields} - _HANDLE_SETTINGS
_DEFAULT_NAME = "Model"
_Deferred: Any = ray_compat.deferred_application_class()


def deployment(*, name: str | None = None, **settings: Any) -> serve.Application:
    """Return a model as a bound deployment with no routes, to pass to your own `bind`.

    Give its handle to `AsyncClient` or `Client`. `settings` are those of `app`, apart from the ones
    about HTTP. The two Serve deployments are called `name` and `name` + "_Replica", and the default
    names are Model, Model_1 and so on.

    This only checks the settings. Ray is not touched until Serve deploys the application.
    """
    if refused := sorted(settings.keys() & _HTTP_ONLY):
        raise SettingsError(
            f"{refused[0]}: is a setting of the HTTP server, and a deployment() has no routes. "
            "Its handle needs no API key, so guard the routes of your own ingress"
        )
    if name is not None and not (isinstance(name, str) and name.replace("-", "_").isidentifier()):
        raise SettingsError(f"name: must be a word such as Reward, not {name!r:.80}")
    load_settings(settings)
    application: serve.Application = ModelDeployment(name, settings)
    return application


class ModelDeployment(_Deferred):  # type: ignore[misc]
    """The result of `deployment`. It becomes an Ingress and a Replica when Serve deploys it."""

    def __init__(self, name: str | None, settings: dict[str, Any]) -> None:
        self.name = name
        self.settings = settings

    @staticmethod
    def bind_all(
        app_name: str, parts: Sequence["ModelDeployment"], others: Sequence[serve.Deployment]
    ) -> list[serve.Application]:
        """Size an application's models around its `others`, convert their weights, and bind them.

        This waits for the conversions, so that a bad checkpoint raises our own error, and in an
        update leaves the old application serving.
        """
        start.refuse_ray_client(None)
        head.adopt_settings_if_built_elsewhere()
        begin_start()
        gpu = connection.has_gpu(connection.possible_nodes())
        names = _names([part.name for part in parts], {other.name for other in others})
        models = [
            _Model.of(app_name, name, part.settings, gpu)
            for name, part in zip(names, parts, strict=True)
        ]
        tenancy = models[0].tenancy
        in_use = deployments.others_use(
            [model.tenancy for model in models],
            is_deployed=tenancy.had_deployments or any(tenancy.deployed(o.name) for o in others),
        )
        claims = [
            claim
            for other in others
            for claim in claims_of(
                ray_compat.deployment_options(other) | tenancy.overrides.get(other.name, {})
            )
        ]
        placements = [model.place(models, in_use, claims) for model in models]
        on_head = head.is_head()
        weights = [Weights(make_recipe(model.engine, False, on_head=on_head)) for model in models]
        Weights.order(weights, wait=True)
        return list(map(_Model.bind, models, weights, placements))


class _Model(NamedTuple):
    """One model of an application, with its resolved settings."""

    name: str
    engine: EngineSettings
    api: ApiSettings
    settings: DeploymentSettings
    tenancy: Tenancy

    @classmethod
    def of(cls, app_name: str, name: str, given: dict[str, Any], gpu: bool) -> "_Model":
        engine, api, settings = load_settings(given)
        # GPTJ_API_KEY and the like may be set for an HTTP server on the same machine.
        api = ApiSettings.of({field: getattr(api, field) for field in _HANDLE_SETTINGS})
        tenancy = Tenancy(app_name, replicas_name=_replicas_name(name))
        tenancy.warn_of_overrides(name)
        return cls(name, resolve(engine, gpu=gpu), api, settings, tenancy)

    @property
    def shares_cpus(self) -> bool:
        """Whether the model takes an equal share of the free CPUs, rather than a fixed amount."""
        return self.engine.device == "cpu" and not self.settings.cpus_per_replica

    def fixed_claims(self) -> list[Claim]:
        """Return the resources of the replicas that must be able to start, unless they share."""
        if self.shares_cpus:
            return []
        leader: Claim = {"CPU": self.settings.cpus_per_replica or 1}
        on_gpu = self.engine.device == "cuda"
        ranks = [leader | {"GPU": 1}] * self.engine.ranks
        if not on_gpu:
            ranks = [leader, *[{"CPU": RANK_CPUS}] * (self.engine.ranks - 1)]
        return ranks * max(self.settings.min_replicas, 1)

    def place(
        self, models: Sequence["_Model"], in_use: list[InUse], claims: list[Claim]
    ) -> deployments.Placement:
        """Size the replicas, leaving room for `claims` and for the rest of `models`."""
        claims = [*claims, *chain(*(one.fixed_claims() for one in models if one is not self))]
        sharers = sum(one.shares_cpus for one in models) if self.shares_cpus else 1
        try:
            placement = deployments.place(
                self.engine, self.settings, self.tenancy, in_use, claims, sharers
            )
        except SettingsError as error:
            cpus, gpus = (sum(claim.get(kind, 0) for claim in claims) for kind in ("CPU", "GPU"))
            raise SettingsError(
                f"{self.name}: {error}. The application's other deployments need {cpus:g} CPU(s) "
                f"and {gpus:g} GPU(s), and one that only awaits handles can have "
                'ray_actor_options={"num_cpus": 0}'
            ) from None
        # The KV caches of all the models on CPUs may have to fit in one node's memory.
        caches = placement.size.per_node * sum(one.engine.device == "cpu" for one in models)
        size = placement.size if placement.size.gpus else replace(placement.size, per_node=caches)
        return placement._replace(size=size)

    def bind(self, weights: Weights, placement: deployments.Placement) -> serve.Application:
        tenancy, size = self.tenancy, placement.size
        where = f"as {self.name} in {tenancy.name}, with {size.cpus:g} CPU(s) for each replica"
        notes = StartNotes(where, tenancy.updating, tenancy.key)
        # Serve's controller is not ours to configure, so only our own processes get the variables.
        runtime_env = dict(ray.get_runtime_context().runtime_env)
        runtime_env["env_vars"] = ray_compat.ONE_THREAD_VARIABLES | runtime_env.get("env_vars", {})
        replicas = deployments.replicas_of(
            weights,
            self.engine,
            self.settings,
            placement,
            notes,
            tenancy.replicas_name,
            runtime_env,
        )
        return deployments.ingress_of(
            weights,
            replicas,
            self.api,
            self.settings,
            notes,
            most_replicas=size.max_replicas,
            has_routes=False,
            name=self.name,
            runtime_env=runtime_env,
        )


def claims_of(options: dict[str, Any]) -> list[Claim]:
    """Return the resources of a deployment's first replicas, from its options in a config file."""
    actor = options.get("ray_actor_options") or {}
    own = {"CPU": actor.get("num_cpus", 1), "GPU": actor.get("num_gpus") or 0}
    replicas = options.get("num_replicas")
    if scaling := options.get("autoscaling_config"):
        replicas = max(scaling.get("initial_replicas") or 0, scaling.get("min_replicas", 1))
    bundles: list[Claim] = options.get("placement_group_bundles") or [own]
    return bundles * (max(replicas, 1) if isinstance(replicas, int) else 1)


def _names(given: Sequence[str | None], taken: set[str]) -> list[str]:
    """Return each model's name: the given one, or else the first default that is not taken."""
    taken = set(taken)
    for name in filter(None, given):
        if clash := taken & {name, _replicas_name(name)}:
            raise SettingsError(f"name: the application has two deployments named {clash.pop()}")
        taken |= {name, _replicas_name(name)}
    defaults = chain([_DEFAULT_NAME], (f"{_DEFAULT_NAME}_{number}" for number in count(1)))
    free = (name for name in defaults if not taken & {name, _replicas_name(name)})
    return [name or next(free) for name in given]


def _replicas_name(name: str) -> str:
    return f"{name}_Replica"
