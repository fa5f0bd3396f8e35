"""The rest of the application, for the few questions that an ingress cannot answer itself."""

import asyncio
import time
from contextlib import suppress
from typing import Any, TypedDict

from ray import serve
from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle

from serve_app.cluster.ray_compat import ask_for_deployment
from serve_app.cluster.sizing import InUse

REPLICA = "Replica"
INGRESS = "Ingress"

_FRESH_SECONDS = 0.5
_PATIENCE_SECONDS = 2


class ReplicaConfig(TypedDict):
    """The replicas' `user_config`: what an update may change in them, and what it must know."""

    model: str
    stall_timeout: float
    stream_rate: float | None
    cpus: float
    others_use: list[InUse]
    """As it was before this application held anything."""


class Fleet:
    """Asks the application's other ingresses and its replicas."""

    def __init__(self, app_name: str) -> None:
        self._app_name = app_name
        self._taken = 0.0
        self._asking: asyncio.Task[None] | None = None
        self._can_start = False
        self._ingresses: DeploymentHandle[Any] | None = None

    async def ask_ingresses(self, method: str, *arguments: object) -> list[Any]:
        """The answers that come in time. All are asked, even if one is dead or slow."""
        if self._ingresses is None:
            self._ingresses = await asyncio.to_thread(serve.get_app_handle, self._app_name)
        asked = self._ingresses.broadcast(method, *arguments)
        try:
            # The blocking form times each answer by itself, where the async one gives all or none.
            answers = await asyncio.to_thread(
                asked.results, timeout_s=_PATIENCE_SECONDS, return_exceptions=True
            )
        except TimeoutError:
            return []
        return [answer for answer in answers if not isinstance(answer, BaseException)]

    async def wanted_model(self) -> str | None:
        """The fingerprint of the replicas that Serve would start, if it says so in time."""
        with suppress(TimeoutError, RayError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                config = await ask_for_deployment(self._app_name, REPLICA)
            return (config and config.user_config and config.user_config.get("model")) or None
        return None

    async def can_start(self) -> bool:
        """Whether no replica has failed since the last good start.

        The last known answer if the controller is slow: serving does not depend on it.
        """
        if time.monotonic() - self._taken > _FRESH_SECONDS:
            if self._asking is None or self._asking.done():
                self._asking = asyncio.create_task(asyncio.to_thread(self._ask))
            await asyncio.wait([self._asking], timeout=_PATIENCE_SECONDS)
        return self._can_start

    def _ask(self) -> None:
        application = serve.status().applications.get(self._app_name)
        # While an update is being built, Serve lists no deployments, and the old ones serve.
        replicas = application and application.deployments.get(REPLICA)
        self._can_start = not (replicas and replicas.status in ("UNHEALTHY", "DEPLOY_FAILED"))
        self._taken = time.monotonic()
