"""The queue between the process that holds the journal and Ray Data, run as an actor."""

import asyncio

from serve_app.cluster.store import StoredModel


class Feed:
    def __init__(self, model: StoredModel, bundles: list[bytes | None]) -> None:
        self._model = model
        self._bundles: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._reads = self._starts = 0
        for bundle in bundles:
            self._bundles.put_nowait(bundle)

    async def model(self) -> StoredModel:
        """Ray warns of a restartable actor that is given anything this large as an argument."""
        return self._model

    async def put(self, bundle: bytes | None) -> None:
        """Called when another bundle has been answered. None ends the input."""
        self._starts = 0
        self._bundles.put_nowait(bundle)

    async def take(self) -> bytes | None:
        return await self._bundles.get()

    async def count_read(self) -> int:
        self._reads += 1
        return self._reads

    async def count_start(self) -> int:
        """How many engines have started since the job last moved on."""
        self._starts += 1
        return self._starts
