"""Feeds one engine from many threads, so that its batch stays full between bundles."""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from serve_app.engine.thread import EngineThread
from serve_app.errors import RequestError
from serve_app.offline.answering.openai_calls import OpenAiCalls
from serve_app.offline.answering.results import Reply, Result, RowBundle, failure
from serve_app.offline.answering.translation import Translator
from serve_app.offline.job import Job
from serve_app.settings.engine import USUAL_BATCH_SIZE
from serve_app.tables.rows import Row

if TYPE_CHECKING:
    from serve_app.engine.engine import Engine

# A bundle is an eighth of the engine's batch, and an engine holds 64 bundles at once. That keeps
# the batch full even if each bundle is waiting for a few long rows. With --logits, so many results
# would take too much memory.
_BUNDLES_PER_BATCH = 8
_BUNDLES_PER_ENGINE = 64
_ROWS_PER_ENGINE_WITH_LOGITS = 8


def bundle_rows(job: Job) -> int:
    """Return the number of rows that are sent to an engine together."""
    batch_size = job.engine.max_batch_size or USUAL_BATCH_SIZE
    return 1 if job.settings.logits else math.ceil(batch_size / _BUNDLES_PER_BATCH)


def bundles_per_engine(job: Job) -> int:
    """Return the number of bundles that one engine works on at once."""
    return _ROWS_PER_ENGINE_WITH_LOGITS if job.settings.logits else _BUNDLES_PER_ENGINE


class Worker:
    """Answers bundles of rows on one engine."""

    def __init__(self, job: Job, build: Callable[[], "Engine"]) -> None:
        self.thread = EngineThread(build)
        self.translator = Translator(job, self.thread.engine.info)
        self._job = job
        self._lock = threading.Lock()
        self._ready = time.monotonic()

    def answer(self, bundle: RowBundle) -> Reply:
        """Run a bundle's rows, and return their results. Raise UnavailableError if the engine
        died.
        """

        with self._lock:
            calls = self._calls if any(row.call for _, row in bundle) else None

        async def together() -> list[Result]:
            return await asyncio.gather(*(self._result(index, row, calls) for index, row in bundle))

        return Reply(asyncio.run(together()), time.monotonic() - self._ready)

    @cached_property
    def _calls(self) -> OpenAiCalls:
        return OpenAiCalls(self._job, self.thread.engine.info, self.thread.run)

    async def _result(self, index: int, row: Row, calls: OpenAiCalls | None) -> Result:
        if calls and row.call:
            return await calls.result(index, row, self.translator.seed_of(index))
        try:
            requests = self.translator.requests(index, row)
            events = [event async for some in self.thread.run(requests) for event in some]
        except RequestError as error:
            return failure(index, row, self._job.settings.task, str(error))
        return self.translator.result(index, row, requests, events)
