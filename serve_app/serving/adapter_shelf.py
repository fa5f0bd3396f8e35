"""The weight owner's adapters. Those of `adapters_dir` are prepared when first asked for."""

import asyncio
import logging
import time
from collections import defaultdict
from typing import Any

from ray.exceptions import RayError

from serve_app.checkpoints.adapters.places import AdapterFolder, Stamp, stamp_of
from serve_app.cluster.store import StoredModel, convert_adapter
from serve_app.protocol.card import AdapterCard

logger = logging.getLogger(__name__)

_SECONDS_AFTER_REPLACEMENT = 3600
"""A request that began under the old weights may yet be resumed, and must find them."""


class AdapterShelf:
    def __init__(self, model: StoredModel) -> None:
        self._card = card = model.card
        self._weights = dict(model.adapters)
        place = card.settings.adapters_dir
        self._folder = AdapterFolder(place, card.working_folder) if place else None
        self._current: dict[str, tuple[Stamp, AdapterCard]] = {}
        self._replaced: dict[AdapterCard, float] = {}
        self._preparing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        # Each task imports torch, so a hundred at once would take all the memory.
        self._tasks = asyncio.Semaphore(2)

    async def sources(self) -> dict[str, str]:
        """The folder's, apart from any with a listed one's name."""
        found = await asyncio.to_thread(self._folder.sources) if self._folder else {}
        for name in self._current.keys() - found.keys():
            self._retire(name)
        for adapter, since in list(self._replaced.items()):
            if time.monotonic() - since > _SECONDS_AFTER_REPLACEMENT:
                del self._replaced[adapter], self._weights[adapter]
        return {name: found[name] for name in found if name not in self._card.adapters}

    async def find(self, name: str) -> AdapterCard | None:
        """As the folder has it now."""
        if (source := (await self.sources()).get(name)) is None:
            return None
        async with self._preparing[name]:
            stamp = await asyncio.to_thread(stamp_of, source)
            if name in self._current and self._current[name][0] == stamp:
                return self._current[name][1]
            try:
                async with self._tasks:
                    adapter, weights = await convert_adapter(self._card, name, source)
            except RayError as error:
                logger.error("The adapter %s could not be prepared: %s", name, error)
                return AdapterCard(name=name, fault="the server's log says why")
            if adapter.fault:
                logger.warning("The adapter %s cannot be served: %s", name, adapter.fault)
            self._retire(name)
            self._replaced.pop(adapter, None)
            self._current[name], self._weights[adapter] = (stamp, adapter), weights
            return adapter

    async def weights(self, adapter: AdapterCard) -> list[Any]:
        """Its reference, in a list so that Ray does not fetch it; or none."""
        if adapter not in self._weights:
            await self.find(adapter.name)  # The owner may have been started again.
        return [self._weights[adapter]] if adapter in self._weights else []

    def _retire(self, name: str) -> None:
        if name in self._current:
            self._replaced[self._current.pop(name)[1]] = time.monotonic()
