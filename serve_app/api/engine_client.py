"""The interface through which the HTTP layer reaches the engines."""

from collections.abc import AsyncGenerator, Sequence
from typing import Protocol

from serve_app.api.activity import FleetStatus
from serve_app.api.watching import Watchlist
from serve_app.protocol.messages import Output, Request
from serve_app.protocol.model_info import AdapterInfo, AdapterStatus, ModelInfo


class EngineClient(Protocol):
    """Runs requests on engines: an ingress uses its replicas, and a test uses one thread."""

    watchlist: Watchlist

    async def look(self, handle: str, abort: bool) -> str | None:
        """Return a running Kobold generation's text so far, and abort it if `abort` is true.

        Every ingress's `Watchlist` is asked for `handle`. Return None if none of them has it.
        """

    async def info(self) -> ModelInfo:
        """Return the served model's description, waiting until its weights are prepared."""

    async def folder_adapters(self) -> dict[str, AdapterStatus]:
        """Return the status of each folder in `adapters_dir`, which must be set."""

    async def folder_adapter(self, name: str) -> AdapterInfo | None:
        """Return the adapter in the subfolder `name` of `adapters_dir`, or None if it is absent.

        The adapter is loaded first if its files are new or have changed.
        """

    async def ready(self) -> bool:
        """Return whether a request sent now would be served."""

    async def metrics(self) -> bytes:
        """Return the whole application's metrics, in Prometheus's text format."""

    async def status(self) -> FleetStatus:
        """Return the whole application's status, without waiting for a model that is loading."""

    def most_prompts(self) -> int:
        """Return how many prompts may be in flight before calls are refused."""

    def run(self, requests: Sequence[Request]) -> AsyncGenerator[list[Output], None]:
        """Yield the outputs of one HTTP call's requests as they come, until all have ended.

        The first item, which may be empty, means that every request was accepted. Before it, this
        raises RequestError or OverloadedError; at any time, UnavailableError. Closing or
        cancelling the generator aborts whatever is unfinished.
        """
