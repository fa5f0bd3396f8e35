"""The state that all HTTP calls to one ingress share."""

import asyncio

from serve_app.api.engine_client import EngineClient
from serve_app.api.keys import Keys
from serve_app.api.lanes import Lanes
from serve_app.api.served_model import ServedModel
from serve_app.settings.api import ApiSettings


class Service:
    """The settings, API keys and worker threads, which exist before the model has loaded."""

    def __init__(
        self, engine_client: EngineClient, settings: ApiSettings, reader_timeout: float | None
    ) -> None:
        self.reader_timeout = reader_timeout
        self.engine_client = engine_client
        self.settings = settings
        self.keys = Keys(settings)
        self.lanes = Lanes()
        self.large_replies = asyncio.Semaphore(2)
        """Calls for raw logits or many states take turns, since a reply can take 256 MiB."""
        self._loading: asyncio.Task[ServedModel] | None = None

    async def model(self) -> ServedModel:
        """Return the served model, waiting until its weights are prepared."""
        if self._loading is None:
            self._loading = asyncio.create_task(self._load())
        # A caller's hang-up or deadline must not make the next caller start the loading again.
        return await asyncio.shield(self._loading)

    async def _load(self) -> ServedModel:
        try:
            info = await self.engine_client.info()
            return await asyncio.to_thread(ServedModel, info, self.settings, self.engine_client)
        except Exception:
            self._loading = None  # The next caller tries again.
            raise
