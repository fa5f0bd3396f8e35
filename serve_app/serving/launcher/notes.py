"""How deployments tell the launching process about their start.

Left alone, a failed constructor is tried again and again, prints pages of tracebacks, and still
lets `serve run` exit with 0.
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
    """The messages that deployments leave for the launching process."""

    url: str
    updating: bool
    """Whether an earlier deployment of the application is serving."""
    key: str

    def announce(self, model: str) -> None:
        """A launcher holds the banner back until the replicas are up too."""
        if not self.heard("model") and not self.heard("launcher"):
            say(self.banner(model))
        self.say("model", model)

    def banner(self, model: str) -> str:
        return f"Serving {model} at {self.url}"

    def awaited(self) -> bool:
        return self.heard("launcher") == "waiting"

    def say(self, topic: str, text: str) -> None:
        ray_compat.put_note(f"{self.key}/{topic}", text)

    def heard(self, topic: str) -> str | None:
        return ray_compat.get_note(f"{self.key}/{topic}")

    @asynccontextmanager
    async def constructing(self) -> AsyncIterator[None]:
        """Around the body of a constructor."""
        show_logs()
        ray_compat.keep_replica_on_loopback()
        try:
            yield
        except GptjError as error:
            self.say("failure", str(error))
            if self.awaited():
                # It prints the message and ends the application; a traceback would bury that.
                await asyncio.sleep(_SECONDS_FOR_LAUNCHER)
            raise
