"""What the calls of one application share."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

from serve_app.protocol.card import ModelCard
from serve_app.protocol.intake import Intake
from serve_app.protocol.messages import Event, Request
from serve_app.settings.api import ApiSettings

T = TypeVar("T")


class Upstream(Protocol):
    """Whatever runs the engines."""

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


class Service:
    def __init__(
        self, upstream: Upstream, settings: ApiSettings, reader_timeout: float | None
    ) -> None:
        self.reader_timeout = reader_timeout
        self.upstream = upstream
        self.settings = settings
        self._intake: Intake | None = None
        self._loading = asyncio.Lock()
        self._heavy_lane = ThreadPoolExecutor(1, "gptj-heavy")

    async def intake(self) -> Intake:
        if self._intake is None:
            async with self._loading:
                if self._intake is None:
                    self._intake = await asyncio.to_thread(Intake, await self.upstream.card())
        return self._intake

    async def off_loop(self, work: Callable[[], T], *, heavy: bool) -> T:
        """Heavy jobs take turns on one thread, so light ones never wait behind them."""
        lane = self._heavy_lane if heavy else None
        return await asyncio.get_running_loop().run_in_executor(lane, work)
