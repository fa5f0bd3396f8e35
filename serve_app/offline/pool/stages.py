"""The stages that run in Ray's workers. A block holds one pickled bundle, or its reply."""

import asyncio
import pickle
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import ray
from ray.actor import ActorHandle
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata

from serve_app.cluster.engines import load_engine
from serve_app.cluster.logs import show_logs
from serve_app.cluster.sizing import Size
from serve_app.cluster.store import StoredModel
from serve_app.errors import GptjError, UnavailableError
from serve_app.offline.answering.results import Reply, RowBundle
from serve_app.offline.job import Job
from serve_app.offline.pool.worker import Worker


class Feed:
    """An actor that queues bundles between the process that holds the journal and Ray Data."""

    def __init__(self, model: StoredModel, bundles: list[bytes | None]) -> None:
        self._model = model
        self._bundles: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._reads = self._starts = 0
        for bundle in bundles:
            self._bundles.put_nowait(bundle)

    async def model(self) -> StoredModel:
        """Return the stored model.

        Engines fetch it here, since Ray warns if a restartable actor has so large an argument.
        """
        return self._model

    async def put(self, bundle: bytes | None) -> None:
        """Queue the next bundle, once an earlier bundle has been answered. None ends the input."""
        self._starts = 0
        self._bundles.put_nowait(bundle)

    async def take(self) -> bytes | None:
        return await self._bundles.get()

    async def count_read(self) -> int:
        """Count a start of the task that reads the bundles, and return the number so far."""
        self._reads += 1
        return self._reads

    async def count_start(self) -> int:
        """Count an engine's start, and return the number of starts since a bundle was last
        queued.
        """
        self._starts += 1
        return self._starts


class BundleSource(Datasource):
    """A Ray Data source with one read task, which takes bundles from the `Feed`."""

    def __init__(self, feed: "ActorHandle[Any]") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.feed = feed

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ReadTask(partial(_read, self.feed), unknown)]


def _read(feed: "ActorHandle[Any]") -> Iterator[pa.Table]:
    # Ray expects a second attempt to yield the same blocks, but those have left the queue.
    reads: Any = ray.get(feed.count_read.remote())
    if reads > 1:
        raise RuntimeError("the task that reads the rows died")
    while (bundle := ray.get(feed.take.remote())) is not None:
        yield _block([bundle])


class BatchEngine:
    """The Ray Data actor that holds an engine.

    An expected failure is returned as a reply, since Ray would print a traceback if it were raised.
    """

    def __init__(self, job: Job, size: Size, feed_name: str, most_starts: int) -> None:
        show_logs()
        feed = ray.get_actor(feed_name)  # Ray logs an error if a restartable actor gets a handle.
        self.worker: Worker | GptjError
        try:
            # Ray Data restarts a dead actor for ever, even if the same rows always kill it.
            starts: Any = ray.get(feed.count_start.remote())
            if starts > most_starts:
                raise UnavailableError(
                    "the engines keep dying, perhaps for lack of memory; "
                    "try a lower --kv-cache-tokens or --max-batch-size"
                )
            model: Any = ray.get(feed.model.remote())
            self.worker = Worker(job, lambda: load_engine(model, size.cpus, size.per_node)[0])
        except GptjError as error:
            self.worker = error

    def __call__(self, block: pa.Table) -> pa.Table:
        return _block([pickle.dumps(self._answer(bundle)) for bundle in unpack(block)])

    def _answer(self, bundle: RowBundle) -> Reply | GptjError:
        if isinstance(self.worker, GptjError):
            return self.worker
        try:
            return self.worker.answer(bundle)
        except UnavailableError as error:
            return error


def _block(values: list[bytes]) -> pa.Table:
    return pa.table({"pickled": pa.array(values, pa.large_binary())})


def unpack(block: pa.Table) -> Iterator[Any]:
    return (pickle.loads(value.as_buffer()) for value in block["pickled"])
