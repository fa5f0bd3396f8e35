"""The autoscaled deployment: one engine a replica."""

import asyncio
import logging
import pickle
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING

from serve_app.cluster.engines import load_engine
from serve_app.cluster.process import calm_garbage_collector, import_engine
from serve_app.cluster.sizing import Size
from serve_app.engine.thread import EngineThread
from serve_app.errors import SettingsError
from serve_app.model.adapters.weights import AdapterWeights
from serve_app.model.machine.nvidia import gpu_fault
from serve_app.protocol.card import AdapterCard
from serve_app.serving.autoscaling import OUTSTANDING_TOKENS
from serve_app.serving.dispatch.feeds import Feeds, OtherModel
from serve_app.serving.fleet import ReplicaConfig
from serve_app.serving.launcher.notes import StartNotes
from serve_app.serving.metrics import EngineMetrics, Family
from serve_app.serving.weights import Weights

if TYPE_CHECKING:
    from serve_app.engine.engine import Engine

logger = logging.getLogger(__name__)

# On a CPU, every message is paid for with the engine's own cores.
_STREAM_RATES = {"cpu": 10, "cuda": 500}


class Replica:
    async def __init__(  # type: ignore[misc]
        self,
        weights: Weights,
        device: str,
        size: Size,
        notes: StartNotes,
    ) -> None:
        loop = asyncio.get_running_loop()
        self._model, self._device = weights.fingerprint, device
        self._lease = asyncio.create_task(weights.keep())

        def fetch(adapter: AdapterCard) -> AdapterWeights:
            return asyncio.run_coroutine_threadsafe(weights.fetch_adapter(adapter), loop).result()

        def build() -> "Engine":
            engine, self._ranks = load_engine(model, size.cpus, size.per_node, fetch)
            return engine

        async with notes.constructing():
            await asyncio.to_thread(_get_ready, device)
            model = await weights.ask("model")
            started = time.monotonic()
            self._runner = await asyncio.to_thread(EngineThread, build)
        calm_garbage_collector()
        self._metrics = EngineMetrics()
        self._feeds = Feeds(self._runner, self._metrics.observe)
        description = self._runner.engine.describe()
        logger.info("Replica ready in %.1f s: %s", time.monotonic() - started, description)

    async def reconfigure(self, config: ReplicaConfig) -> None:
        """Serve calls this at the start, and for an update that keeps the replica."""
        self._runner.stall_timeout = config["stall_timeout"]
        self._runner.stream_rate = config["stream_rate"] or _STREAM_RATES[self._device]

    async def feed(self, link: str, model: str) -> AsyncGenerator[bytes, None]:
        if model != self._model:
            yield pickle.dumps(OtherModel())
            return
        async with aclosing(self._feeds.feed(link)) as messages:
            async for message in messages:
                yield message

    async def submit(self, link: str, orders: bytes) -> None:
        self._feeds.submit(link, orders)

    async def wake(self) -> None:
        """Serve starts a replica for a call that finds none."""

    async def metrics(self) -> list[Family]:
        self._metrics.publish(self._runner.stats)
        return self._metrics.collect()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        self._metrics.publish(self._runner.stats)
        return {OUTSTANDING_TOKENS: self._feeds.take_demand()}

    async def check_health(self) -> None:
        try:
            if self._ranks:
                self._ranks.check()
        except Exception as error:
            self._runner.close(str(error))
        self._runner.check()

    def __del__(self) -> None:
        if hasattr(self, "_runner"):
            self._runner.close()
            if self._ranks:
                self._ranks.close()


def _get_ready(device: str) -> None:
    """What need not wait for the weights: imports, and a card that is of no use."""
    import_engine()

    if device == "cuda" and (fault := gpu_fault()):
        raise SettingsError(f"device: {fault}")
