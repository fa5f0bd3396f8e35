"""The autoscaled deployment: one engine a replica."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ray import serve

from serve_app.cluster.engines import load_engine
from serve_app.cluster.sizing import Size
from serve_app.cluster.store import import_engine
from serve_app.engine.thread import EngineThread, Ticket
from serve_app.errors import RequestError, SettingsError, UnavailableError
from serve_app.model.machine.nvidia import gpu_fault
from serve_app.protocol.messages import Event, Request
from serve_app.serving.autoscaling import OUTSTANDING_TOKENS
from serve_app.serving.launcher.notes import StartNotes
from serve_app.serving.metrics import EngineMetrics
from serve_app.settings.deployment import DeploymentSettings

if TYPE_CHECKING:
    from serve_app.engine.engine import Engine

logger = logging.getLogger(__name__)

# On a CPU, every message is paid for with the engine's own cores.
_STREAM_RATES = {"cpu": 10, "cuda": 500}


class EngineDown(NamedTuple):
    reason: str
    accepted: bool
    """False if the engine was down already, so that the requests cannot be the cause."""


Reply = list[Event] | RequestError | EngineDown
"""Failures travel as values, since Serve logs a traceback for whatever a replica raises."""


class Replica:
    async def __init__(  # type: ignore[misc]
        self,
        weights: Any,
        device: str,
        settings: DeploymentSettings,
        size: Size,
        notes: StartNotes,
    ) -> None:
        def build() -> "Engine":
            engine, self._ranks = load_engine(model, size.cpus, size.per_node)
            return engine

        async with notes.constructing():
            await asyncio.to_thread(_get_ready, device)
            model = await weights.model.remote()
            started = time.monotonic()
            stream_rate = settings.stream_rate or _STREAM_RATES[device]
            self._runner = await asyncio.to_thread(
                EngineThread, build, settings.stall_timeout, stream_rate
            )
        self._metrics = EngineMetrics()
        description = self._runner.engine.describe()
        logger.info("Replica ready in %.1f s: %s", time.monotonic() - started, description)

    async def generate(
        self, requests: Sequence[Request], *, prefix: Sequence[int] = ()
    ) -> AsyncGenerator[Reply, None]:
        """As `Upstream.run`. Only the router reads `prefix`."""
        # Made here and not in the batch, so that a caller cancelled meanwhile still releases it.
        ticket = Ticket(requests)
        try:
            refusal = await self._admit(ticket)
            if isinstance(refusal, UnavailableError):
                yield EngineDown(str(refusal), accepted=False)
            elif refusal:
                yield refusal
            else:
                if any(request.stream for request in requests):
                    yield []
                admitted, counts = time.monotonic(), dict[tuple[str, int], int]()
                async for events in ticket.events():
                    self._time(events, counts, time.monotonic() - admitted)
                    yield events
        except UnavailableError as error:
            yield EngineDown(str(error), accepted=True)
        finally:
            self._runner.release(ticket)

    # Only admission is batched. Generating in here would hold short requests behind long ones.
    @serve.batch(max_batch_size=256, batch_wait_timeout_s=0)
    async def _admit(self, tickets: list[Ticket]) -> list[RequestError | UnavailableError | None]:
        return self._runner.submit(tickets)

    def _time(self, events: list[Event], counts: dict[tuple[str, int], int], now: float) -> None:
        for event in events:
            choice = (event.request_id, event.index)
            tokens = counts[choice] = counts.get(choice, 0) + len(event.token_ids)
            first = event.first_token_seconds
            if event.finish_reason and first is not None:
                self._metrics.first_token.observe(first)
                if tokens > 1:
                    self._metrics.per_token.observe(max(now - first, 0) / (tokens - 1))

    async def record_autoscaling_stats(self) -> dict[str, float]:
        stats = self._runner.stats
        self._metrics.publish(stats)
        return {OUTSTANDING_TOKENS: stats.outstanding_tokens}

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
