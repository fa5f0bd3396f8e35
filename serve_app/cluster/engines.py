"""Builds an engine inside a Ray actor, from a model in the object store."""

from functools import partial
from typing import TYPE_CHECKING

import ray

from serve_app.cluster.process import import_engine
from serve_app.cluster.ranks import Followers, start_ranks
from serve_app.cluster.store import StoredModel, fetch_draft, fetch_parts, with_progress
from serve_app.engine.scheduling.adapter_slots import Fetch

if TYPE_CHECKING:
    from serve_app.engine.engine import Engine


def load_engine(
    model: StoredModel, cpus: float, replicas_here: int, fetch_adapter: Fetch | None = None
) -> tuple["Engine", Followers | None]:
    """Return a warmed-up engine that uses `cpus` cores, and its follower ranks if it has any.

    `replicas_here` is the number of replicas that may share this node's memory.
    """
    import_engine()
    import psutil
    import torch

    from serve_app.engine.draft_model import DraftModel
    from serve_app.loading import build_engine

    # Ray counts hardware threads, but two on one core share its arithmetic units.
    threads = max(min(round(cpus), max(psutil.cpu_count(logical=False) or 0, 2)), 1)
    torch.set_num_threads(threads)
    info = model.info
    fetch = fetch_adapter or (lambda adapter: ray.get(model.adapters[adapter]))
    draft = None if model.draft is None else DraftModel(fetch_draft(model.draft), info)
    build = partial(build_engine, info, fetch_adapter=fetch, draft_model=draft)
    if info.settings.ranks == 1:
        parts = with_progress("Loading", fetch_parts(model.parts), info)
        return build(parts, replicas_here=replicas_here), None
    runner, followers = start_ranks(info, model.parts, threads, replicas_here)
    return build((), runner), followers
