"""Lets an ingress query the other ingresses and Serve's controller."""

import asyncio
import time
from contextlib import suppress
from typing import Any, TypedDict

from ray import serve
from ray.exceptions import RayError

from serve_app.cluster.ray_compat import ask_for_deployment, own_handle
from serve_app.cluster.sizing import InUse

REPLICA = "Replica"
INGRESS = "Ingress"
"""The names of the two deployments of `app`. Those of `deployment` are chosen for each model."""

_FRESH_SECONDS = 0.5
_PATIENCE_SECONDS = 2


class ReplicaConfig(TypedDict):
    """The replicas' `user_config`.

    It holds the settings that an update can change without a restart, and the facts that the next
    deployment reads back from Serve.
    """

    model: str
    """The model's fingerprint."""
    stall_timeout: float
    stream_rate: float | None
    cpus: float
    others_use: list[InUse]
    """The resources that other applications held when this one was first deployed."""


class Fleet:
    """An ingress's view of the other ingresses and the replicas of its model."""

    def __init__(self, app_name: str, replicas_name: str) -> None:
        self._app_name = app_name
        self._replicas_name = replicas_name
        self._answered_at = 0.0
        self._asking: asyncio.Task[None] | None = None
        self._can_start = False

    async def ask_ingresses(self, method: str, *arguments: object) -> list[Any]:
        """Call `method` on every ingress, and return the answers that arrive in time."""
        asked = own_handle().broadcast(method, *arguments)
        try:
            # Only the blocking form of `results` keeps the other answers when one times out.
            answers = await asyncio.to_thread(
                asked.results, timeout_s=_PATIENCE_SECONDS, return_exceptions=True
            )
        except TimeoutError:
            return []
        return [answer for answer in answers if not isinstance(answer, BaseException)]

    async def wanted_model(self) -> str | None:
        """Return the fingerprint of the model that Serve is deploying, or None if Serve is slow."""
        with suppress(TimeoutError, RayError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                config = await ask_for_deployment(self._app_name, self._replicas_name)
            return (config and config.user_config and config.user_config.get("model")) or None
        return None

    async def can_start(self) -> bool:
        """Return False if Serve reports that replicas are failing to start or stay healthy.

        If the controller is slow, the last answer is reused, since serving does not depend on it.
        """
        if time.monotonic() - self._answered_at > _FRESH_SECONDS:
            if self._asking is None or self._asking.done():
                self._asking = asyncio.create_task(asyncio.to_thread(self._ask))
            await asyncio.wait([self._asking], timeout=_PATIENCE_SECONDS)
        return self._can_start

    def _ask(self) -> None:
        application = serve.status().applications.get(self._app_name)
        # While an update is being built, Serve lists no deployments, and the old ones serve.
        replicas = application and application.deployments.get(self._replicas_name)
        self._can_start = not (replicas and replicas.status in ("UNHEALTHY", "DEPLOY_FAILED"))
        self._answered_at = time.monotonic()
