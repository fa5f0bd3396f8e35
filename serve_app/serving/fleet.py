"""The rest of the application, for the few questions that an ingress cannot answer itself."""

import asyncio
import time
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

REPLICA = "Replica"
WEIGHTS = "Weights"

_FRESH_SECONDS = 0.5
_PATIENCE_SECONDS = 2


class Fleet:
    def __init__(self, app_name: str) -> None:
        self._app_name = app_name
        self._taken = 0.0
        self._asking: asyncio.Task[None] | None = None
        self._can_start = False
        self._ingresses: DeploymentHandle[Any] | None = None

    async def ask_ingresses(self, method: str, *arguments: object) -> str | None:
        """The answer of whichever has one. All are asked, even if one is dead or slow."""
        if self._ingresses is None:
            self._ingresses = await asyncio.to_thread(serve.get_app_handle, self._app_name)
        asked = self._ingresses.broadcast(method, *arguments)
        try:
            answers = await asked.results_async(timeout_s=_PATIENCE_SECONDS, return_exceptions=True)
        except TimeoutError:
            return None
        return next((answer for answer in answers if isinstance(answer, str)), None)

    async def can_start(self) -> bool:
        """Whether the weights are there and no replica has failed since the last good start.

        The last known answer if the controller is slow: serving does not depend on it.
        """
        if time.monotonic() - self._taken > _FRESH_SECONDS:
            if self._asking is None or self._asking.done():
                self._asking = asyncio.create_task(asyncio.to_thread(self._ask))
            await asyncio.wait([self._asking], timeout=_PATIENCE_SECONDS)
        return self._can_start

    def _ask(self) -> None:
        application = serve.status().applications.get(self._app_name)
        states = {n: d.status for n, d in application.deployments.items()} if application else {}
        failed = states.get(REPLICA) in (None, "UNHEALTHY", "DEPLOY_FAILED")
        self._can_start = not failed and states.get(WEIGHTS, "HEALTHY") == "HEALTHY"
        self._taken = time.monotonic()
