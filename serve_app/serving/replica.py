"""The Replica deployment, which Serve autoscales. Each replica runs one engine."""

import asyncio
import logging
import pickle
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from serve_app.api.activity import ReplicaStatus
from serve_app.cluster.engines import load_engine
from serve_app.cluster.process import calm_garbage_collector, import_engine
from serve_app.cluster.sizing import Size
from serve_app.engine.thread import EngineThread
from serve_app.errors import SettingsError, UnavailableError
from serve_app.model.adapters.weights import AdapterWeights
from serve_app.model.machine.nvidia import gpu_fault
from serve_app.protocol.messages import Output
from serve_app.protocol.model_info import AdapterInfo
from serve_app.protocol.request_group import OutputQueue
from serve_app.serving.autoscaling import OUTSTANDING_TOKENS
from serve_app.serving.dispatch.replica_client import (
    HEARTBEAT_SECONDS,
    Command,
    OtherModel,
    StreamMessage,
)
from serve_app.serving.fleet import ReplicaConfig
from serve_app.serving.launcher.notes import StartNotes
from serve_app.serving.metrics import EngineMetrics, Family
from serve_app.serving.weights import Weights

if TYPE_CHECKING:
    from serve_app.engine.engine import Engine

logger = logging.getLogger(__name__)

# Streamed messages a second. A CPU sends fewer, because they take the engine's own cores.
_STREAM_RATES = {"cpu": 10, "cuda": 500}
_MISSED_HEARTBEATS = 15


class Replica:
    """Loads an engine from the object store, and serves it to every ingress."""

    async def __init__(  # type: ignore[misc]
        self,
        weights: Weights,
        device: str,
        size: Size,
        notes: StartNotes,
    ) -> None:
        loop = asyncio.get_running_loop()
        self._fingerprint = weights.fingerprint
        self._device = device
        self._lease = asyncio.create_task(weights.keep())

        def fetch(adapter: AdapterInfo) -> AdapterWeights:
            return asyncio.run_coroutine_threadsafe(weights.fetch_adapter(adapter), loop).result()

        def build() -> "Engine":
            engine, self._ranks = load_engine(model, size.cpus, size.per_node, fetch)
            return engine

        async with notes.constructing():
            await asyncio.to_thread(_get_ready, device)
            model = await weights.ask("model")
            started = time.monotonic()
            self._thread = await asyncio.to_thread(EngineThread, build)
        calm_garbage_collector()
        self._metrics = EngineMetrics()
        self._streams = OutputStreams(self._thread, self._metrics.observe)
        description = self._thread.engine.describe()
        logger.info("Replica ready in %.1f s: %s", time.monotonic() - started, description)

    async def reconfigure(self, config: ReplicaConfig) -> None:
        """Apply `user_config`. Serve calls this at the start, and in an update with no restart."""
        self._thread.stall_timeout = config["stall_timeout"]
        self._thread.engine.stream_rate = config["stream_rate"] or _STREAM_RATES[self._device]

    async def stream(self, stream_id: str, fingerprint: str) -> AsyncGenerator[bytes, None]:
        """Yield one ingress's outputs, pickled here because Ray's pickling is several times
        slower.
        """
        if fingerprint != self._fingerprint:
            yield pickle.dumps(OtherModel())
            return
        async with aclosing(self._streams.serve(stream_id)) as messages:
            async for message in messages:
                yield pickle.dumps(message)

    async def submit(self, stream_id: str, commands: bytes) -> None:
        """Apply a pickled batch of commands from the ingress that owns this stream."""
        self._streams.submit(stream_id, pickle.loads(commands))

    async def wake(self) -> None:
        """Do nothing. An ingress calls this so that Serve scales up from zero replicas."""

    async def metrics(self) -> list[Family]:
        self._metrics.publish(self._thread.stats)
        return self._metrics.collect()

    async def status(self) -> ReplicaStatus:
        path = self._thread.engine.describe_path()
        return ReplicaStatus(self._metrics.process, path, self._thread.stats)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        self._metrics.publish(self._thread.stats)
        return {OUTSTANDING_TOKENS: self._streams.take_demand()}

    async def check_health(self) -> None:
        try:
            if self._ranks:
                self._ranks.check()
        except Exception as error:
            self._thread.close(str(error))
        self._thread.check()

    def __del__(self) -> None:
        if hasattr(self, "_thread"):
            self._thread.close()
            if self._ranks:
                self._ranks.close()


@dataclass
class _Stream:
    """A replica's state for one connected ingress."""

    queue: OutputQueue = field(default_factory=OutputQueue)
    backlog: int = 0
    missed_heartbeats: int = 0


class OutputStreams:
    """The replica's end of its connections, one for each ingress's `ReplicaClient`."""

    def __init__(self, thread: EngineThread, observe: Callable[[list[Output]], None]) -> None:
        self._thread = thread
        self._observe = observe
        self._streams: dict[str, _Stream] = {}
        self._had_request = False

    async def serve(self, stream_id: str) -> AsyncGenerator[StreamMessage, None]:
        """Yield the engine's capacity, then lists of outputs. Closing aborts the requests."""
        stream = self._streams[stream_id] = _Stream()
        watch = asyncio.create_task(_end_when_silent(stream))
        try:
            self._thread.open(stream.queue)
            yield self._thread.engine.capacity
            while True:
                outputs = await stream.queue.take()
                yield outputs
                self._observe(outputs)
        except UnavailableError as error:
            yield error
        finally:
            watch.cancel()
            del self._streams[stream_id]
            self._thread.release(stream.queue)

    def submit(self, stream_id: str, commands: list[Command]) -> None:
        if (stream := self._streams.get(stream_id)) is None:
            return  # The stream has ended, and the ingress will resume these requests.
        stream.missed_heartbeats = 0
        for command in commands:
            if command.backlog is not None:
                stream.backlog = command.backlog
        requests = [request for command in commands for request in command.add]
        aborts = [request_id for command in commands for request_id in command.abort]
        if requests:
            self._had_request = True
        if requests or aborts:
            self._thread.submit(stream.queue, requests, aborts)

    def take_demand(self) -> int:
        """Return the tokens still to compute, here and waiting in the ingresses, for autoscaling.

        The result is at least 1 if any request has arrived since the last call, so that requests
        which finish between two reports still keep a replica alive.
        """
        least = 1 if self._had_request else 0
        self._had_request = False
        backlog = sum(stream.backlog for stream in self._streams.values())
        return max(self._thread.stats.outstanding_tokens + backlog, least)


async def _end_when_silent(stream: _Stream) -> None:
    """Fail a stream whose ingress stops sending heartbeats. Ray would leave it open for ever."""
    while stream.missed_heartbeats < _MISSED_HEARTBEATS:
        await asyncio.sleep(HEARTBEAT_SECONDS)
        stream.missed_heartbeats += 1
    stream.queue.fail(UnavailableError("the ingress went silent"))


def _get_ready(device: str) -> None:
    """Import the engine and check the GPU, neither of which needs to wait for the weights."""
    import_engine()

    if device == "cuda" and (fault := gpu_fault()):
        raise SettingsError(f"device: {fault}")
