"""Keeps an ingress's adapter table up to date with `adapters_dir`."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any

from serve_app.api.engine_client import EngineClient
from serve_app.errors import GptjError
from serve_app.protocol.adapters import AdapterTable

_SECONDS_TO_KEEP_NAMES = 1
_PATIENCE_SECONDS = 30
"""Once a lookup has taken this long, a known adapter is served in the version last seen."""
_LONGEST_NAME = 255


@dataclass
class _Lookups:
    """The lookups of one adapter name. One runs at a time, and at most one more is queued."""

    deadline: float
    """When requests for a known adapter stop waiting for the lookup that is running."""
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    waiting: asyncio.Task[None] | None = None


class AdapterRefresher:
    """Asks the adapter registry, which is in another process, what a folder holds now.

    A request waits for a lookup that starts after the request arrived, so it sees any earlier
    replacement of the folder. All requests that arrive during one lookup share the next.
    """

    def __init__(self, table: AdapterTable, engine_client: EngineClient) -> None:
        self._table = table
        self._engine_client = engine_client
        self._lookups: dict[str, _Lookups] = {}
        self._names: list[str] = []
        self._names_expire = 0.0

    async def refresh(self, name: str) -> None:
        """Update the table's entry for `name`, once the registry has prepared that folder."""
        if len(name) > _LONGEST_NAME:
            return
        if name not in self._lookups:
            self._lookups[name] = _Lookups(time.monotonic() + _PATIENCE_SECONDS)
        lookups = self._lookups[name]
        if lookups.waiting is None:
            lookups.waiting = asyncio.create_task(self._look_up(name, lookups))
        lookup = lookups.waiting
        patience = max(0, lookups.deadline - time.monotonic()) if name in self._table else None
        await asyncio.wait([lookup], timeout=patience)
        if lookup.done():
            lookup.result()

    async def names(self) -> list[str]:
        """Return the folders that are served, or would be if a request named them.

        Only error messages use this list, so it may be a second old.
        """
        if time.monotonic() > self._names_expire:
            self._names_expire = time.monotonic() + _SECONDS_TO_KEEP_NAMES
            statuses = await self._engine_client.folder_adapters()
            self._names = [name for name, one in statuses.items() if one.version or not one.error]
        return self._names

    async def _look_up(self, name: str, lookups: _Lookups) -> None:
        async with lookups.turn:
            lookups.waiting = None
            lookups.deadline = time.monotonic() + _PATIENCE_SECONDS
            try:
                self._table.update(name, await self._engine_client.folder_adapter(name))
            except GptjError:  # The weight owner is failing, but replicas may hold the adapter.
                if name not in self._table:
                    raise
            finally:
                if lookups.waiting is None:
                    del self._lookups[name]


def adapter_names_in(given: dict[str, Any]) -> list[str]:
    """Return the values in a request body, of any dialect, that may name an adapter."""
    parameters = given.get("parameters")
    tgi = parameters.get("adapter_id") if isinstance(parameters, dict) else None
    options = given.get("options")
    python = options.get("adapter") if isinstance(options, dict) else None
    values = (given.get("model"), given.get("adapter"), tgi, python)
    return list(dict.fromkeys(name for name in values if isinstance(name, str)))
