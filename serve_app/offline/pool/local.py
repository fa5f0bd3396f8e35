"""A job on one engine in this process, where Ray would only add the time that it takes to start."""

from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import islice

from serve_app.cluster.connection import starts_local_ray
from serve_app.cluster.process import import_engine
from serve_app.model.machine.nvidia import use_gpu
from serve_app.offline.answering.results import Reply, RowBundle
from serve_app.offline.job import Job
from serve_app.offline.pool.worker import Worker, bundle_rows, bundles_an_engine
from serve_app.settings.resolve import resolve


def needs_ray(job: Job) -> bool:
    """Whether there is a cluster to use, or more than one engine or rank to run."""
    settings = job.settings
    if settings.address or job.engine.ranks > 1 or (settings.replicas or 1) > 1:
        return True
    if not starts_local_ray(None):
        return True
    # Only now, since a command that merely feeds a cluster has no use for torch.
    import_engine()
    import torch

    may_use_every_card = job.engine.device != "cpu" and settings.replicas is None
    return may_use_every_card and torch.cuda.device_count() > 1


@contextmanager
def start_engine(job: Job) -> Iterator["LocalEngine"]:
    from serve_app.loading import build_engine, prepare

    info, parts = prepare(resolve(job.engine, gpu=use_gpu(job.engine)))
    worker = Worker(job, lambda: build_engine(info, parts))
    with ThreadPoolExecutor(bundles_an_engine(job), "gptj-rows") as threads:
        try:
            yield LocalEngine(job, worker, threads)
        finally:
            worker.thread.stop()  # First, since that ends the threads that wait for it.


class LocalEngine:
    """Each bundle waits for its rows on a thread of its own, as it does in Ray's actors."""

    def __init__(self, job: Job, worker: Worker, threads: ThreadPoolExecutor) -> None:
        self.info = worker.thread.engine.info
        self.bundle_rows = bundle_rows(job)
        self._depth = bundles_an_engine(job)
        self._worker = worker
        self._threads = threads

    def run(self, bundles: Iterator[RowBundle]) -> Iterator[Reply]:
        """A bundle goes in for each reply that comes out, so memory stays level."""
        running: set[Future[Reply]] = set()
        while True:
            for bundle in islice(bundles, self._depth - len(running)):
                running.add(self._threads.submit(self._worker.answer, bundle))
            if not running:
                return
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for future in done:
                yield future.result()
