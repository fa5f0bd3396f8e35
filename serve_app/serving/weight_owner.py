"""The actor that owns the weights in the object store, and so outlives every replica."""

import asyncio
from pathlib import Path
from typing import Any

from serve_app.cluster.ray_compat import keep_replica_on_loopback
from serve_app.cluster.store import StoredModel, convert
from serve_app.protocol.card import ModelCard
from serve_app.serving.launcher.notes import StartNotes
from serve_app.settings.engine import EngineSettings


class WeightOwner:
    """If it dies, running replicas keep what they have, and it is started again for the next."""

    async def __init__(  # type: ignore[misc]
        self, settings: EngineSettings, folder: Path, notes: StartNotes, pack: bool = False
    ) -> None:
        async with notes.constructing():
            self._model = await asyncio.to_thread(convert, settings, folder, pack)
        notes.say("model", _summary(self._model.card))

    async def card(self) -> ModelCard:
        return self._model.card

    async def model(self) -> StoredModel:
        return self._model


class DeployedWeightOwner(WeightOwner):
    """On a cluster that outlives the launcher, Serve starts and ends it with the application."""

    async def __init__(self, *arguments: Any) -> None:  # type: ignore[misc]
        keep_replica_on_loopback()
        await super().__init__(*arguments)


def _summary(card: ModelCard) -> str:
    count = card.config.parameters
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M"
    precision = card.dtype + (" with int8 weights" if card.settings.quantize == "int8" else "")
    return f"{card.name} ({size} parameters, {precision}, {card.device})"
