"""What Serve's controller knows of the replicas, asked only when a decision needs it."""

import asyncio
import time
from typing import Any, NamedTuple

from ray import serve

REPLICA = "Replica"
WEIGHTS = "Weights"

_FRESH_SECONDS = 0.5
_PATIENCE_SECONDS = 2


class Census(NamedTuple):
    running: int = 0
    starting: int = 0
    can_start: bool = False
    """Whether the weights are there and no replica has failed since the last good start."""


class Fleet:
    def __init__(self, app_name: str) -> None:
        self._app_name = app_name
        self._taken = 0.0
        self._asking: asyncio.Task[None] | None = None
        self.latest = Census()

    async def census(self) -> Census:
        """The last known one if the controller is slow: serving does not depend on it."""
        if time.monotonic() - self._taken > _FRESH_SECONDS:
            if self._asking is None or self._asking.done():
                self._asking = asyncio.create_task(asyncio.to_thread(self._ask))
            await asyncio.wait([self._asking], timeout=_PATIENCE_SECONDS)
        return self.latest

    def _ask(self) -> None:
        application = serve.status().applications.get(self._app_name)
        deployments = application.deployments if application else {}
        if replicas := deployments.get(REPLICA):
            counts: dict[Any, int] = replicas.replica_states
            self.latest = Census(
                running=counts.get("RUNNING", 0) + counts.get("PENDING_MIGRATION", 0),
                starting=counts.get("STARTING", 0),
                can_start=(WEIGHTS not in deployments or deployments[WEIGHTS].status == "HEALTHY")
                and replicas.status not in ("UNHEALTHY", "DEPLOY_FAILED"),
            )
        else:
            self.latest = Census()
        self._taken = time.monotonic()
