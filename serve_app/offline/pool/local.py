"""Runs a job on one engine in this process, which saves the time that Ray takes to start."""

from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import islice

from serve_app.cluster.connection import starts_local_ray
from serve_app.cluster.process import import_engine
from serve_app.model.machine.nvidia import use_gpu
from serve_app.offline.answering.results import Reply, RowBundle
from serve_app.offline.job import Job
from serve_app.offline.pool.worker import Worker, bundle_rows, bundles_per_engine
from serve_app.settings.resolve import resolve


def needs_ray(job: Job) -> bool:
    """Return True if there is a cluster to use, or more than one engine or rank to run."""
    settings = job.settings
    if settings.address or job.engine.ranks > 1 or (settings.replicas or 1) > 1:
        return True
    if not starts_local_ray(None):
        return True
    # torch is imported late, since a command that only feeds a cluster does not need it.
    import_engine()
    import torch

    may_use_every_gpu = job.engine.device != "cpu" and settings.replicas is None
    return may_use_every_gpu and torch.cuda.device_count() > 1


@contextmanager
def start_engine(job: Job) -> Iterator["LocalEngine"]:
    from serve_app.loading import build_engine, prepare

    info, parts = prepare(resolve(job.engine, gpu=use_gpu(job.engine)))
    worker = Worker(job, lambda: build_engine(info, parts))
    with ThreadPoolExecutor(bundles_per_engine(job), "gptj-rows") as threads:
        try:
            yield LocalEngine(job, worker, threads)
        finally:
            worker.thread.stop()  # This releases the threads that the executor will wait for.


class LocalEngine:
    """One engine in this process, with a thread to wait for each bundle of rows in flight."""

    def __init__(self, job: Job, worker: Worker, threads: ThreadPoolExecutor) -> None:
        self.processor = worker.thread.engine.processor
        self.bundle_rows = bundle_rows(job)
        self._depth = bundles_per_engine(job)
        self._worker = worker
        self._threads = threads

    def run(self, bundles: Iterator[RowBundle], most: int | None = None) -> Iterator[Reply]:
        """Run the bundles of rows, and yield a reply for each as it finishes.

        Only a fixed number of bundles is in flight at once, which bounds memory.
        """
        depth = min(self._depth, most or self._depth)
        running: set[Future[Reply]] = set()
        while True:
            for bundle in islice(bundles, depth - len(running)):
                running.add(self._threads.submit(self._worker.answer, bundle))
            if not running:
                return
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for future in done:
                yield future.result()
