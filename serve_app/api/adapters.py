"""Keeps an input processor up to date with `adapters_dir`, for the names that requests use."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from serve_app.errors import GptjError
from serve_app.protocol.input_processor import InputProcessor
from serve_app.protocol.model_info import AdapterInfo, AdapterStatus

_FRESH_SECONDS = 1
_PATIENCE_SECONDS = 30
"""Once a question has been open this long, a known adapter is served as it was last seen."""
_LONGEST_NAME = 255


class AdapterCache:
    """Spares the adapter registry a question for every request: an answer stands for a second."""

    def __init__(
        self,
        processor: InputProcessor,
        find: Callable[[str], Awaitable[AdapterInfo | None]],
        list_all: Callable[[], Awaitable[dict[str, AdapterStatus]]],
    ) -> None:
        self._known = processor.adapters
        self._find = find
        self._list_all = list_all
        self._names: list[str] = []
        self._names_stand_until = 0.0
        self._asking: dict[str, tuple[asyncio.Task[None], float]] = {}
        self._seen: dict[str, float] = {}

    async def look_for(self, name: str) -> None:
        if time.monotonic() < self._seen.get(name, 0) or len(name) > _LONGEST_NAME:
            return
        if name not in self._asking:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            self._asking[name] = asyncio.create_task(self._ask(name)), deadline
        asking, deadline = self._asking[name]
        patience = max(0, deadline - time.monotonic()) if name in self._known else None
        await asyncio.wait([asking], timeout=patience)
        if asking.done():
            asking.result()

    async def names(self) -> list[str]:
        """Those that are served, or would be if asked for."""
        if time.monotonic() > self._names_stand_until:
            self._names_stand_until = time.monotonic() + _FRESH_SECONDS
            statuses = await self._list_all()
            self._names = [name for name, one in statuses.items() if one.version or not one.error]
        return self._names

    async def _ask(self, name: str) -> None:
        try:
            if adapter := await self._find(name):
                self._known[name] = adapter
                self._seen[name] = time.monotonic() + _FRESH_SECONDS
            else:
                self._known.pop(name, None)
                self._seen.pop(name, None)
        except GptjError:  # The weights' owner is in trouble, but replicas may hold the adapter.
            if name not in self._known:
                raise
        finally:
            del self._asking[name]


def names_in(given: dict[str, Any]) -> list[str]:
    """Whatever in a body of any dialect may name an adapter."""
    parameters = given.get("parameters")
    tgi = parameters.get("adapter_id") if isinstance(parameters, dict) else None
    return [
        name for name in (given.get("model"), given.get("adapter"), tgi) if isinstance(name, str)
    ]
