"""The actor that owns a model's weights in the object store, through restarts and updates."""

import asyncio
import logging
import math
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ray
from tenacity import RetryCallState, retry, retry_if_exception_type, wait_exponential

from serve_app.checkpoints.adapters.registry import AdapterRegistry
from serve_app.checkpoints.identity import Identity
from serve_app.checkpoints.sources.commits import Commits
from serve_app.cluster.logs import show_logs
from serve_app.cluster.store import AdapterConverter, StoredModel, convert
from serve_app.errors import GptjError, OutageError
from serve_app.protocol.model_info import AdapterInfo, AdapterStatus, ModelInfo
from serve_app.settings.engine import EngineSettings

logger = logging.getLogger(__name__)

RENEWAL_SECONDS = 10
_LEASE = 6
_FIRST_LEASE = 60
"""The leases, in renewals that may be missed. The first must last until an ingress starts."""
_LONGEST_PAUSE_SECONDS = 60
_SECONDS_A_FAILURE_STANDS = 30
_ADAPTER_THREADS = 256
"""Each lookup of an adapter that is being prepared blocks one of these threads."""


@dataclass(frozen=True)
class Recipe:
    """Everything that the weight owner needs to convert the weights, now or after a restart."""

    fingerprint: str
    settings: EngineSettings
    folder: Path
    pack: bool
    variables: Mapping[str, str] = field(repr=False)
    identity: Identity | None = None
    """The hashes of the model's files at deployment, or None if they could not be read."""
    commits: Commits = field(default_factory=dict)
    """The hub commits that were deployed. A later conversion reads the same ones."""


def _log_outage(attempt: RetryCallState) -> None:
    error = attempt.outcome and attempt.outcome.exception()
    logger.warning("%s. Trying again in %d s", error, attempt.upcoming_sleep)


class WeightOwner:
    """Converts a checkpoint once, and owns its weights and its adapters' in the object store.

    The actor belongs to no deployment or job, and ends once no ingress or replica renews its lease.
    Its methods return errors as values, since Ray would wrap a raised one in a traceback.
    """

    def __init__(self, recipe: Recipe) -> None:
        show_logs()
        self._recipe = recipe
        self._lease = _FIRST_LEASE
        self._failed_at = math.inf
        self._registry: AdapterRegistry[Any] | None = None
        """Follows `adapters_dir`, if that is set, once the model is converted."""
        self._adapter_threads = ThreadPoolExecutor(_ADAPTER_THREADS, "gptj-adapters")
        self._refreshing: Future[None] | None = None
        loop = asyncio.get_event_loop()
        self._expiry = loop.create_task(self._expire())
        self._model = loop.create_task(self._convert())

    async def adopt(self, recipe: Recipe) -> None:
        """Take a new deployment's recipe, and retry a failed conversion with its credentials."""
        self._recipe = recipe
        self._lease = _FIRST_LEASE
        self._retry_failure(0)

    async def renew(self, starting: bool = False) -> None:
        self._lease = _FIRST_LEASE if starting else _LEASE

    async def model(self) -> StoredModel | GptjError:
        self._retry_failure(_SECONDS_A_FAILURE_STANDS)
        return await asyncio.shield(self._model)

    async def info(self) -> ModelInfo | GptjError:
        model = await self.model()
        return model if isinstance(model, GptjError) else model.info

    async def folder_adapters(self) -> dict[str, AdapterStatus] | GptjError:
        """Return each folder's status at once. Changed folders are prepared in the background."""
        if isinstance(model := await self.model(), GptjError):
            return model
        if self._registry is None:
            return {}
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = self._adapter_threads.submit(self._registry.refresh)
        return await asyncio.to_thread(self._registry.statuses)

    async def folder_adapter(self, name: str) -> AdapterInfo | GptjError | None:
        if isinstance(model := await self.model(), GptjError):
            return model
        if self._registry is None:
            return None
        return await asyncio.wrap_future(self._adapter_threads.submit(self._registry.find, name))

    async def adapter_weights(self, adapter: AdapterInfo) -> list[Any] | GptjError:
        """Return a list that holds the weights' object reference, or is empty if they are gone.

        The list keeps Ray from fetching the object.
        """
        if isinstance(model := await self.model(), GptjError):
            return model
        if adapter in model.adapters:
            return [model.adapters[adapter]]
        if self._registry is None:
            return []
        finding = self._adapter_threads.submit(self._registry.weights, adapter)
        reference = await asyncio.wrap_future(finding)
        return [] if reference is None else [reference]

    def _retry_failure(self, older_than: float) -> None:
        """Start the conversion again if it failed at least `older_than` seconds ago."""
        if time.monotonic() - self._failed_at >= older_than:
            self._model = asyncio.create_task(self._convert())
            self._failed_at = math.inf

    async def _convert(self) -> StoredModel | GptjError:
        try:
            model = await self._convert_through_outages()
        except GptjError as error:
            self._failed_at = time.monotonic()
            return error
        if model.info.settings.adapters_dir:
            self._registry = AdapterRegistry(model.info, AdapterConverter(model.info).convert)
        logger.info("Chat uses %s", model.info.chat.description)
        return model

    @retry(
        retry=retry_if_exception_type(OutageError),
        wait=wait_exponential(max=_LONGEST_PAUSE_SECONDS),
        before_sleep=_log_outage,
    )
    async def _convert_through_outages(self) -> StoredModel:
        recipe = self._recipe  # `adopt` may replace the recipe between attempts.
        model = await asyncio.to_thread(
            convert,
            recipe.settings,
            recipe.folder,
            recipe.pack,
            recipe.variables,
            recipe.identity,
            recipe.commits,
        )
        return model._replace(info=replace(model.info, fingerprint=recipe.fingerprint))

    async def _expire(self) -> None:
        while self._lease:
            await asyncio.sleep(RENEWAL_SECONDS)
            self._lease -= 1
        ray.kill(ray.get_runtime_context().current_actor)
