"""How deployments tell the launching process about their start.

Left alone, a failed constructor is tried again and again, prints pages of tracebacks, and still
lets `serve run` exit with 0.
"""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from serve_app.errors import GptjError
from serve_app.serving import internals
from serve_app.serving.logs import show_logs

_SECONDS_FOR_LAUNCHER = 30


@dataclass(frozen=True)
class Startup:
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def say(self, topic: str, text: str) -> None:
        internals.put_note(f"{self.key}/{topic}", text)

    def heard(self, topic: str) -> str | None:
        return internals.get_note(f"{self.key}/{topic}")

    @asynccontextmanager
    async def constructing(self) -> AsyncIterator[None]:
        """Around the body of a constructor."""
        show_logs()
        try:
            yield
        except GptjError as error:
            self.say("failure", str(error))
            if self.heard("launcher") == "waiting":
                # It prints the message and ends the application; a traceback would bury that.
                await asyncio.sleep(_SECONDS_FOR_LAUNCHER)
            raise
