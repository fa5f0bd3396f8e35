"""Runs a job on Ray Data, streaming bundles of rows through a pool of engine actors."""

import logging
import math
import os
import pickle
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import ray
from ray.data import ActorPoolStrategy, DataContext, Dataset

from serve_app.cluster import ray_compat
from serve_app.cluster.connection import connect, has_gpu, possible_nodes, starts_local_ray
from serve_app.cluster.preflight import check_start
from serve_app.cluster.sizing import Size, size_replicas
from serve_app.cluster.store import StoredModel, convert
from serve_app.errors import GptjError, UnavailableError
from serve_app.offline.answering.results import Reply, RowBundle
from serve_app.offline.job import Job
from serve_app.offline.pool.stages import BatchEngine, BundleSource, Feed, unpack
from serve_app.offline.pool.worker import bundle_rows, bundles_per_engine
from serve_app.protocol.input_processor import InputProcessor
from serve_app.settings.deployment import DeploymentSettings
from serve_app.settings.resolve import resolve

_SPARE_BUNDLES = 4
_STARTS = 3
_SECONDS_BETWEEN_ROUNDS_ON_A_CPU = 0.4


@contextmanager
def start_engines(job: Job, rows: int) -> Iterator["EnginePool"]:
    """Start or join Ray, prepare the weights, and yield a pool that is sized for `rows` rows."""
    os.environ.setdefault("RAY_DATA_LOG_LEVEL", "CRITICAL")
    logging.getLogger("ray.data").setLevel(os.environ["RAY_DATA_LOG_LEVEL"].upper())
    engine = (
        check_start(job.engine).settings if starts_local_ray(job.settings.address) else job.engine
    )
    connect(job.settings.address)
    try:
        nodes = possible_nodes()
        engine = resolve(engine, gpu=has_gpu(nodes))
        replicas = job.settings.replicas
        wanted = DeploymentSettings(min_replicas=replicas or 1, max_replicas=replicas)
        size = size_replicas(engine, wanted, nodes)
        yield EnginePool(job, convert(engine), size, rows)
    except ray.exceptions.RayError as error:
        reason = getattr(error, "cause", None) or error
        first_line = str(reason).strip().partition("\n")[0]
        raise UnavailableError(
            f"Ray could not finish the job: {type(reason).__name__}: {first_line}"
        ) from None


class EnginePool:
    """Runs a job's rows on several engines, each in a Ray Data actor."""

    def __init__(self, job: Job, model: StoredModel, size: Size, rows: int) -> None:
        self.job = job
        self.model = model
        self.size = size
        self.processor = InputProcessor(model.info)
        self.bundle_rows = bundle_rows(job)
        bundles = math.ceil(rows / self.bundle_rows)
        self.replicas = min(size.max_replicas, bundles)
        # Limit each engine to its share, or the first one to load would take all of a small job.
        share = math.ceil(bundles / self.replicas)
        self.depth = min(share, bundles_per_engine(job))

    def run(self, bundles: Iterator[RowBundle], most: int | None = None) -> Iterator[Reply]:
        """Run the bundles of rows, and yield a reply for each as it finishes.

        After the first few, a bundle is submitted only when a reply arrives, which bounds memory.
        """
        depth = min(self.depth, most or self.depth)
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        unsent = chain(map(pickle.dumps, bundles), [None])
        first = list(islice(unsent, self.replicas * (depth + _SPARE_BUNDLES)))
        name = f"feed-{secrets.token_hex(8)}"
        feed: Any = ray.remote(Feed).options(name=name, num_cpus=0, label_selector=here)
        feed = feed.remote(self.model, first)
        for block in self._dataset(feed, name, here, depth).iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            for reply in unpack(block):
                if isinstance(reply, GptjError):
                    raise reply
                for bundle in islice(unsent, 1):
                    ray.get(feed.put.remote(bundle))
                yield reply

    def _dataset(self, feed: Any, feed_name: str, here: dict[str, str], depth: int) -> Dataset:
        ray_compat.give_ray_data_actors_values()
        context = DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        context.target_max_block_size = 1  # Pass each bundle on at once.
        context.execution_no_progress_timeout_s = -1  # One row on a CPU can take hours.
        settings = self.job.settings
        if self.model.info.device == "cpu" and not (settings.logits or settings.reads_states):
            # Ray Data's scheduler may share the engine's cores, so it is slowed down. The engine
            # has enough bundles queued to stay busy meanwhile.
            ray_compat.pace_ray_data(_SECONDS_BETWEEN_ROUNDS_ON_A_CPU)
        source = ray.data.read_datasource(
            BundleSource(feed), override_num_blocks=1, num_cpus=0, label_selector=here
        )
        most_starts = _STARTS * self.replicas
        pool = ActorPoolStrategy(
            size=self.replicas,
            max_tasks_in_flight_per_actor=depth,
            max_concurrent_calls_per_actor=depth,
            enable_true_multi_threading=True,
        )
        answered: Dataset = source.map_batches(
            BatchEngine,
            batch_size=None,
            batch_format="pyarrow",
            compute=pool,
            fn_constructor_args=(self.job, self.size, feed_name, most_starts),
            num_cpus=self.size.cpus,
            num_gpus=self.size.gpus,
        )
        return answered
