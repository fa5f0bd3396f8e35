"""The weight owner's adapters. Those of `adapters_dir` are prepared when first asked for.

A folder that changes is prepared again. If that fails, its last good version keeps serving.
"""

import asyncio
import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ray.exceptions import RayError

from serve_app.api.adapters import AdapterStatus
from serve_app.checkpoints.adapters.places import AdapterFolder
from serve_app.checkpoints.identity import identify_adapter
from serve_app.cluster.store import StoredModel, convert_adapter
from serve_app.errors import CheckpointError
from serve_app.protocol.card import AdapterCard

logger = logging.getLogger(__name__)

_SECONDS_AFTER_REPLACEMENT = 3600
"""A request that began under the old weights may yet be resumed, and must find them."""
_SECONDS_BETWEEN_RENAMES = 2
"""A folder is replaced by two renames, so one that is missing may be about to return."""
_SECONDS_BEFORE_RETRY = 30
_POLL_SECONDS = 0.05
_ATTEMPTS = 3


@dataclass
class _Entry:
    """A folder that has been asked for."""

    served: AdapterCard | None = None
    """Its last good version."""
    tried: str | None = None
    """The identity of the files that were last prepared, well or not."""
    error: str | None = None
    """Why those failed."""
    retry_at: float = math.inf
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def is_current(self, identity: str) -> bool:
        return identity == self.tried and time.monotonic() < self.retry_at


class AdapterShelf:
    def __init__(self, model: StoredModel) -> None:
        self._card = card = model.card
        self._weights = dict(model.adapters)
        place = card.settings.adapters_dir
        self._folder = AdapterFolder(place, card.working_folder) if place else None
        self._entries: dict[str, _Entry] = {}
        self._replaced: dict[AdapterCard, float] = {}
        self._logged: set[tuple[str, str]] = set()
        self._refreshing: asyncio.Future[Any] | None = None
        # Each task imports torch, so a hundred at once would take all the memory.
        self._tasks = asyncio.Semaphore(2)

    async def statuses(self) -> dict[str, AdapterStatus]:
        """Of every folder, with no wait. Those that have changed are prepared in the background."""
        if self._folder is None:
            return {}
        sources = await asyncio.to_thread(self._folder.sources)
        problems = await asyncio.to_thread(self._folder.problems)
        for name in sources.keys() & self._card.adapters.keys():
            problems[name] = f"the setting adapters lists another {name}, which is served instead"
        for _, problem in sorted(problems.items() - self._logged):
            logger.error("In adapters_dir, %s", problem)
        self._logged = set(problems.items())
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.gather(*map(self.find, list(self._entries)))
        self._drop_old_weights()
        statuses = {}
        for name in sorted({*sources, *problems}):
            entry = self._entries.get(name, _Entry())
            version = entry.served.version if entry.served else None
            statuses[name] = AdapterStatus(version, problems.get(name) or entry.error)
        return statuses

    async def find(self, name: str) -> AdapterCard | None:
        """What now serves that name, or a card with the fault if nothing can."""
        if name in self._card.adapters or not (source := await self._source(name)):
            if gone := self._entries.pop(name, None):
                self._retire(gone)
            return None
        entry = self._entries.setdefault(name, _Entry())
        async with entry.lock:
            for _ in range(_ATTEMPTS):  # The files may change again while they are read.
                identity = await _identify(source)
                if identity is None or entry.is_current(identity):
                    break
                await self._prepare(name, source, entry, identity)
        return entry.served or AdapterCard(name=name, fault=await self._fault(name, entry))

    async def weights(self, adapter: AdapterCard) -> list[Any]:
        """Its reference, in a list so that Ray does not fetch it; or none."""
        if adapter not in self._weights:
            await self.find(adapter.name)  # The owner may have been started again.
        return [self._weights[adapter]] if adapter in self._weights else []

    async def _source(self, name: str) -> str | None:
        deadline = time.monotonic() + _SECONDS_BETWEEN_RENAMES
        while self._folder:
            source = await asyncio.to_thread(self._folder.source_of, name)
            if source or name not in self._entries or time.monotonic() > deadline:
                return source
            await asyncio.sleep(_POLL_SECONDS)
        return None

    async def _prepare(self, name: str, source: str, entry: _Entry, identity: str) -> None:
        retry_at = math.inf
        try:
            async with self._tasks:
                adapter, weights = await convert_adapter(self._card, name, source)
        except RayError as error:  # Such as a lack of memory, which may pass.
            logger.error("The task that prepares the adapter %s failed: %s", name, error)
            adapter = AdapterCard(name=name, fault="the server's log says why")
            retry_at = time.monotonic() + _SECONDS_BEFORE_RETRY
        if await _identify(source) != identity:
            return  # What was read may be one version's config with another's weights.
        entry.tried, entry.error, entry.retry_at = identity, adapter.fault, retry_at
        if adapter.fault:
            kept = ", so its last good version keeps serving" if entry.served else ""
            logger.error("The adapter %s cannot be loaded%s: %s", name, kept, adapter.fault)
            return
        self._retire(entry)
        self._replaced.pop(adapter, None)
        entry.served, self._weights[adapter] = adapter, weights
        logger.info("The adapter %s now serves version %s", name, adapter.version[:8])

    async def _fault(self, name: str, entry: _Entry) -> str:
        problems = await asyncio.to_thread(self._folder.problems) if self._folder else {}
        return problems.get(name) or entry.error or "its files are still being written"

    def _retire(self, entry: _Entry) -> None:
        if entry.served:
            self._replaced[entry.served] = time.monotonic()

    def _drop_old_weights(self) -> None:
        for adapter, since in list(self._replaced.items()):
            if time.monotonic() - since > _SECONDS_AFTER_REPLACEMENT:
                del self._replaced[adapter], self._weights[adapter]


async def _identify(source: str) -> str | None:
    """None if the folder has just been renamed away."""
    with suppress(CheckpointError, OSError):
        return await asyncio.to_thread(identify_adapter, source)
    return None
