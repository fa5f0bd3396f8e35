"""Lets the ingress and replicas tell the launcher whether they have started.

Without this, Serve would retry a failed constructor again and again and print pages of tracebacks,
and `serve run` would still exit with 0.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from serve_app.cluster import ray_compat
from serve_app.cluster.logs import show_logs
from serve_app.errors import GptjError, say

_SECONDS_FOR_LAUNCHER = 30


@dataclass(frozen=True)
class StartNotes:
    """The messages about one start, kept by topic in the cluster's key-value store.

    The topics are `model` (the loaded model's description), `failure` (an error message) and
    `launcher` (`waiting` or `done`).
    """

    where: str
    """The end of the banner, which says how to reach the model."""
    updating: bool
    """Whether an earlier deployment of the application is serving."""
    key: str

    def announce(self, model: str) -> None:
        """Record that the model is loaded, and print the banner if there is no launcher.

        A launcher prints the banner itself, once the replicas are up too.
        """
        if not self.heard("model") and not self.heard("launcher"):
            say(self.banner(model))
        self.say("model", model)

    def banner(self, model: str) -> str:
        return f"Serving {model} {self.where}"

    def awaited(self) -> bool:
        """Return whether a launcher is still waiting for this start."""
        return self.heard("launcher") == "waiting"

    def say(self, topic: str, text: str) -> None:
        """Store the message for a topic."""
        ray_compat.put_note(f"{self.key}/{topic}", text)

    def heard(self, topic: str) -> str | None:
        """Return the message for a topic, or None if there is none yet."""
        return ray_compat.get_note(f"{self.key}/{topic}")

    @asynccontextmanager
    async def constructing(self) -> AsyncIterator[None]:
        """Wrap a deployment's constructor, to set up its process and report an expected failure."""
        show_logs()
        ray_compat.keep_replica_on_loopback()
        try:
            yield
        except GptjError as error:
            self.say("failure", str(error))
            if self.awaited():
                # Give the launcher time to print the message, which a traceback would bury.
                await asyncio.sleep(_SECONDS_FOR_LAUNCHER)
            raise
