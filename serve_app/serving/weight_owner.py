"""The actor that owns the weights in the object store, and so outlives every replica."""

import asyncio
import logging
from pathlib import Path
from typing import Any

from serve_app.cluster.store import StoredModel, convert
from serve_app.protocol.card import AdapterCard, ModelCard
from serve_app.serving.adapter_shelf import AdapterShelf
from serve_app.serving.launcher.notes import StartNotes
from serve_app.settings.engine import EngineSettings

logger = logging.getLogger(__name__)


class WeightOwner:
    """If it dies, running replicas keep what they have, and it is started again for the next."""

    async def __init__(  # type: ignore[misc]
        self, settings: EngineSettings, folder: Path, notes: StartNotes, pack: bool = False
    ) -> None:
        async with notes.constructing():
            self._model = await asyncio.to_thread(convert, settings, folder, pack)
        self._shelf = AdapterShelf(self._model)
        logger.info("Chat uses %s", self._model.card.chat.description)
        notes.say("model", self._model.card.describe())

    async def card(self) -> ModelCard:
        return self._model.card

    async def model(self) -> StoredModel:
        return self._model

    async def folder_adapters(self) -> list[str]:
        return list(await self._shelf.sources())

    async def folder_adapter(self, name: str) -> AdapterCard | None:
        return await self._shelf.find(name)

    async def adapter_weights(self, adapter: AdapterCard) -> list[Any]:
        return await self._shelf.weights(adapter)
