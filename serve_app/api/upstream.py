"""What the HTTP layer needs of whatever runs the engines."""

from collections.abc import AsyncGenerator, Sequence
from typing import Protocol

from serve_app.protocol.card import ModelCard
from serve_app.protocol.messages import Event, Request


class Upstream(Protocol):
    async def card(self) -> ModelCard:
        """The served model, once its weights are prepared."""

    async def ready(self) -> bool:
        """Whether a request sent now would be served."""

    def run(self, requests: Sequence[Request]) -> AsyncGenerator[list[Event], None]:
        """The events of one HTTP call's requests, as they come, until all have ended.

        The first item, which may be empty, means that every request was accepted. Before it, this
        raises RequestError or OverloadedError; at any time, UnavailableError. Closing or
        cancelling the generator aborts whatever is unfinished.
        """
