"""Keeps an application from disturbing others on the same Serve instance."""

import uuid
from collections.abc import Callable
from typing import Any

import ray
from ray import serve

from serve_app.cluster import ray_compat
from serve_app.errors import SettingsError, say
from serve_app.serving.fleet import INGRESS, REPLICA, ReplicaConfig
from serve_app.serving.launcher.start import Command

_CLASH_ADVICE = "Give this application another --name and --route-prefix"
_shut_serve_down: Callable[[], None] = serve.shutdown


class Tenancy:
    """This application's name and route prefix, and the state of Serve before it was deployed."""

    def __init__(self, name: str, route_prefix: str | None = None, replicas_name: str = REPLICA):
        """`route_prefix` defaults to the config file's. `replicas_name` is a deployment's name."""
        self.details = ray_compat.serve_details()
        self._started_serve = self.details is None
        self.name = name
        self.replicas_name = replicas_name
        before = self._application(self.details)
        self._config = before.get("deployed_app_config") or {}
        self.route_prefix = route_prefix or self._config.get("route_prefix", "/")
        self.overrides = {one["name"]: one for one in self._config.get("deployments", [])}
        """Maps a deployment's name to the options that the config file gives it."""
        self.key = uuid.uuid4().hex
        """The id of this deployment of the application. It is the ingress's `user_config`."""
        self._is_new = not before
        self.had_deployments = bool(before.get("deployments"))
        """Whether Serve lists any. It lists none while it builds an update from a config file."""
        self._taken_over = False
        replicas = self.deployed(replicas_name)
        self.updating = bool(replicas)
        self.earlier: ReplicaConfig | None = (replicas and replicas.user_config) or None

    def deployed(self, deployment: str) -> Any:
        """Return the config of one of the application's deployments, or None if it has no such."""
        asked = ray_compat.ask_for_deployment(self.name, deployment)
        return asked and ray.get(asked)

    def claim(self, command: Command) -> None:
        """Raise if another application or command has this name or route prefix.

        Only an earlier deployment of gptj-serve may be replaced. A blocking command is recorded as
        the application's holder.
        """
        applications = self.details["applications"] if self.details else {}
        for name, other in applications.items():
            if name != self.name and other["route_prefix"] == self.route_prefix:
                raise SettingsError(
                    f"the application {name} has {self.route_prefix}. {_CLASH_ADVICE}"
                )
        before = self._application(self.details)
        if before and not (self.updating and INGRESS in (before["deployments"] or [INGRESS])):
            raise SettingsError(
                f"another kind of application is named {self.name}. {_CLASH_ADVICE}"
            )
        if before and command.blocking and is_held(self.name):
            raise SettingsError(
                f"another command is serving the application {self.name}. {_CLASH_ADVICE}, "
                "or update it with `serve run --non-blocking`"
            )
        if command.blocking:
            ray_compat.put_note(f"held/{self.name}", ray.get_runtime_context().get_job_id())

    def warn_of_overrides(self, ingress_name: str = INGRESS) -> None:
        """Warn if a config file replaces our deployments' resources or autoscaling policy."""
        for deployment in filter(None, map(self.overrides.get, (ingress_name, self.replicas_name))):
            if replaced := deployment.keys() & {"autoscaling_config", "ray_actor_options"}:
                say(
                    f"Warning: the config file replaces all of {deployment['name']}'s "
                    f"{' and '.join(sorted(replaced))}, and so its GPU or its scaling policy. Use "
                    "args instead: max_replicas, accelerator_type, node_labels and the like."
                )

    def status(self) -> dict[str, Any] | None:
        """Return Serve's details of the application, or None unless they are of this deployment."""
        now = self._application(ray_compat.serve_details())
        if not now:
            return None
        ingress = now["deployments"].get(INGRESS, {}).get("deployment_config", {})
        just_arrived = self._is_new and not (self._taken_over or now["deployments"])
        return now if just_arrived or ingress.get("user_config") == self.key else None

    def take_over(self) -> None:
        """Record that this deployment is running. Until then, `leave` spares an earlier one."""
        self._taken_over = True

    def leave(self, *, wait: bool = True) -> None:
        """Remove the application, unless another deployment has replaced ours.

        If we started Serve and it has no other application, shut Serve down too.
        """
        if (self.updating and not self._taken_over) or not (self.status() or self._started_serve):
            return
        others = serve.status().applications.keys() - ({self.name} if self.status() else set())
        if self._started_serve and not others and wait:
            _shut_serve_down()
        elif self.status():
            ray_compat.delete_application(self.name, wait=wait)

    def _application(self, details: dict[str, Any] | None) -> dict[str, Any]:
        return dict(details["applications"].get(self.name, {})) if details else {}


def is_held(name: str) -> bool:
    """Return whether another blocking command is serving this application."""
    job = ray_compat.get_note(f"held/{name}") or ""
    # `serve run --reload` builds again in the same job.
    return job != ray.get_runtime_context().get_job_id() and ray_compat.job_is_running(job)
