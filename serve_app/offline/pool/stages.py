"""The stages of the job's Ray Data pipeline, which run in Ray's workers.

A Ray Data block holds one pickled bundle (a group of rows), or the pickled reply to one.
"""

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
    """A Ray actor that queues bundles of rows, from the job's main process to Ray Data."""

    def __init__(self, model: StoredModel, bundles: list[bytes | None]) -> None:
        self._model = model
        self._bundles: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._reads = self._starts = 0
        for bundle in bundles:
            self._bundles.put_nowait(bundle)

    async def model(self) -> StoredModel:
        """Return the model's description and the references to its weights in the object store.

        Engine actors fetch it here, since Ray warns if a restartable actor has so large an
        argument.
        """
        return self._model

    async def put(self, bundle: bytes | None) -> None:
        """Queue a bundle, or None to end the input.

        The caller does this after each reply, so it also resets the count of engine starts.
        """
        self._starts = 0
        self._bundles.put_nowait(bundle)

    async def take(self) -> bytes | None:
        return await self._bundles.get()

    async def count_read(self) -> int:
        """Record that the read task has started, and return how many times it has.

        A restarted read task fails the job, since the bundles that it took have left the queue.
        """
        self._reads += 1
        return self._reads

    async def count_start(self) -> int:
        """Record that an engine actor has started, and return the starts since the last `put`.

        Many starts with no reply between them mean that the engines keep dying.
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
