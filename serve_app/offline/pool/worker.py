"""Feeds one engine from many threads, so that its batch stays full between bundles."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING

from serve_app.engine.thread import EngineThread
from serve_app.errors import RequestError
from serve_app.offline.answering.openai_calls import OpenAiCalls
from serve_app.offline.answering.results import Reply, Result, RowBundle, SharedWork, failure
from serve_app.offline.answering.scores import scoring_work
from serve_app.offline.answering.translation import Translator
from serve_app.offline.job import Job
from serve_app.protocol.messages import Output, Request
from serve_app.settings.engine import USUAL_BATCH_SIZE
from serve_app.tables.rows import Row

if TYPE_CHECKING:
    from serve_app.engine.engine import Engine

# A bundle is an eighth of the engine's batch, and an engine holds 64 bundles at once. That keeps
# the batch full even if each bundle is waiting for a few long rows. With --logits or --lens, so
# many results would take too much memory.
_BUNDLES_PER_BATCH = 8
_BUNDLES_PER_ENGINE = 64
_ROWS_PER_ENGINE_IF_LARGE = 8


def _has_large_results(job: Job) -> bool:
    return job.settings.logits or job.settings.lens


def bundle_rows(job: Job) -> int:
    """Return the number of rows that are sent to an engine together."""
    batch_size = job.engine.max_batch_size or USUAL_BATCH_SIZE
    return 1 if _has_large_results(job) else math.ceil(batch_size / _BUNDLES_PER_BATCH)


def bundles_per_engine(job: Job) -> int:
    """Return the number of bundles that one engine works on at once."""
    return _ROWS_PER_ENGINE_IF_LARGE if _has_large_results(job) else _BUNDLES_PER_ENGINE


class Worker:
    """Answers bundles of rows on one engine."""

    def __init__(self, job: Job, build: Callable[[], "Engine"]) -> None:
        self.thread = EngineThread(build)
        self.translator = Translator(job, self.thread.engine.processor)
        self._job = job
        self._lock = threading.Lock()
        self._ready = time.monotonic()

    def answer(self, bundle: RowBundle) -> Reply:
        """Run a bundle's rows, and return their results. Raise UnavailableError if the engine
        died.
        """

        with self._lock:
            calls = [(self._calls, index, row) for index, row in bundle if row.call]
        plain = [(index, row) for index, row in bundle if not row.call]
        work = (
            scoring_work(self.translator, plain) if self._job.settings.score else self._each(plain)
        )

        async def together() -> list[Result]:
            called, ran = await asyncio.gather(
                asyncio.gather(
                    *(app.result(n, row, self.translator.seed_of(n)) for app, n, row in calls)
                ),
                asyncio.gather(*map(self._results, work)),
            )
            return list(chain(called, *ran))

        return Reply(asyncio.run(together()), time.monotonic() - self._ready)

    @cached_property
    def _calls(self) -> OpenAiCalls:
        return OpenAiCalls(self._job, self.thread.engine.info, self.thread.run)

    def _each(self, rows: RowBundle) -> Iterator[SharedWork | Result]:
        """Yield each row's own work, or its result if it is refused."""
        for index, row in rows:
            try:
                requests = self.translator.requests(index, row)
            except RequestError as error:
                yield failure(index, row, self._job.settings.task, str(error))
            else:
                yield SharedWork([(index, row)], requests, partial(self._one, index, row, requests))

    def _one(
        self, index: int, row: Row, requests: list[Request], outputs: list[Output]
    ) -> list[Result]:
        return [self.translator.result(index, row, requests, outputs)]

    async def _results(self, work: SharedWork | Result) -> list[Result]:
        if isinstance(work, Result):
            return [work]
        try:
            outputs = [output async for some in self.thread.run(work.requests) for output in some]
        except RequestError as error:
            problem = str(error)
        else:
            if not (failed := [one for one in outputs if one.finish_reason == "error"]):
                return work.results(outputs)
            field, problem = failed[0].error_field, failed[0].error or "the model failed"
            problem = f"{field}: {problem}" if field else problem
        return [failure(index, row, self._job.settings.task, problem) for index, row in work.rows]
