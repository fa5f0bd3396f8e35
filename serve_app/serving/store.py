"""The deployment that owns the weights in the object store, and so outlives every replica."""

import asyncio
from pathlib import Path

from serve_app.engine.card import ModelCard
from serve_app.serving.startup import Startup
from serve_app.serving.weights import StoredModel, convert
from serve_app.settings.engine import EngineSettings


class Weights:
    """If it dies, running replicas keep what they have, and Serve starts it again for the next."""

    async def __init__(  # type: ignore[misc]
        self, settings: EngineSettings, folder: Path, startup: Startup
    ) -> None:
        async with startup.constructing():
            self._model = await asyncio.to_thread(convert, settings, folder)
        startup.say("model", _summary(self._model.card))

    async def card(self) -> ModelCard:
        return self._model.card

    async def model(self) -> StoredModel:
        return self._model


def _summary(card: ModelCard) -> str:
    count = card.config.parameters
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M"
    precision = card.dtype + (" with int8 weights" if card.settings.quantize == "int8" else "")
    return f"{card.name} ({size} parameters, {precision}, {card.device})"
