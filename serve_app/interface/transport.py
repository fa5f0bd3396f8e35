"""The interface between the Python methods and wherever the model runs."""

from collections.abc import AsyncGenerator, Generator
from typing import Protocol

from serve_app.protocol.calls.types import Answer, ModelCall


class Transport(Protocol):
    """Carries a call to a model, and its answers back. Every failure is a GptjError."""

    def run(self, call: ModelCall) -> AsyncGenerator[list[Answer], None]:
        """Yield the call's answers as they come. Closing or cancelling this aborts the rest.

        A stream's first item is an empty list, which says that the call was accepted.
        """

    def run_blocking(self, call: ModelCall) -> Generator[list[Answer], None, None]:
        """Do the same as `run`, without using the caller's event loop if it has one."""

    def close(self) -> None:
        """Release the model or the connections, after `run_blocking`."""

    async def aclose(self) -> None:
        """Release the model or the connections, after `run`."""
