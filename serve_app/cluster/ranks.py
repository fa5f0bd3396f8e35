"""Starts and watches the ranks of a tensor-parallel or pipeline-parallel replica.

The replica's process is the leading rank, and each follower rank is a Ray actor. Steps go through
torch.distributed, so they cost no Ray call. Only the functions that touch tensors import torch, so
that the launcher stays small.
"""

import threading
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from serve_app.cluster.logs import show_logs
from serve_app.cluster.process import import_engine
from serve_app.cluster.ray_compat import here_if_possible
from serve_app.cluster.sizing import RANK_CPUS
from serve_app.cluster.store import fetch_parts
from serve_app.errors import GptjError, UnavailableError
from serve_app.model.parallel.layout import LEADER, RankLayout
from serve_app.protocol.model_info import ModelInfo
from serve_app.settings.engine import EngineSettings

if TYPE_CHECKING:
    from serve_app.model.parallel.links import Address
    from serve_app.model.parallel.rank import Rank
    from serve_app.model.runner import ModelRunner


def bundles(settings: EngineSettings, replica: dict[str, float]) -> list[dict[str, float]]:
    """Return the bundles of a replica's placement group: the leader's, then each follower's."""
    other = {"GPU": 1.0} if settings.device == "cuda" else {"CPU": RANK_CPUS}
    return [replica, *(dict(other) for _ in range(settings.ranks - 1))]


class Followers:
    """The actors of a replica's follower ranks. If one of them ends, the others are killed."""

    def __init__(self, actors: list[Any], loops: list[Any]) -> None:
        self._actors = actors
        self._failure: str | None = None
        threading.Thread(target=self._watch, args=(loops,), name="ranks", daemon=True).start()

    def check(self) -> None:
        """Raise UnavailableError if a rank has ended.

        This never blocks and may be called from any thread, since the engine's thread may be stuck
        waiting for the lost rank.
        """
        if self._failure:
            raise UnavailableError(self._failure)

    def close(self) -> None:
        self._failure = self._failure or "the ranks were stopped"
        _end(self._actors)

    def _watch(self, loops: list[Any]) -> None:
        """Wait for a follower's loop to end, which is always a failure, and then kill the others.

        Killing them also wakes a step that is waiting for them.
        """
        (ended,), _ = ray.wait(loops)
        try:
            ray.get(ended)
        except Exception as error:
            self._failure = self._failure or _explain(loops.index(ended) + 1, error)
        self.close()


def start_ranks(
    info: ModelInfo, parts: list["ray.ObjectRef[Any]"], threads: int, replicas_here: int
) -> tuple["ModelRunner", Followers]:
    """Load the model on every rank, and return the leader's runner and the followers.

    Call this in the process that will run the engine. CPU ranks divide `threads` among them.
    """
    from serve_app.model.parallel.links import Meeting
    from serve_app.model.parallel.rank import LeadingRunner

    ranks = info.settings.ranks
    threads = max(threads // ranks, 1)
    actors = {rank: _start_actor(info.settings, rank) for rank in range(LEADER + 1, ranks)}
    try:
        loads = {
            rank: actor.load.remote(rank, info, parts, threads, replicas_here)
            for rank, actor in actors.items()
        }
        leader = _load(LEADER, info, parts, threads, replicas_here)
        blocks = [_loaded_blocks(rank, load) for rank, load in loads.items()]
        host = ray.util.get_node_ip_address()
        meeting = Meeting(host)
        loops = [actor.follow.remote(meeting.address, info.device) for actor in actors.values()]
        leader.links.join(meeting, host, info.device)
    except BaseException:
        _end(list(actors.values()))
        raise
    return LeadingRunner(leader, blocks), Followers(list(actors.values()), loops)


class Follower:
    """The Ray actor that runs one follower rank."""

    def load(
        self, rank: int, info: ModelInfo, parts: list[Any], threads: int, replicas_here: int
    ) -> int | GptjError:
        """Load this rank's weights, and return its number of KV blocks.

        An expected error is returned rather than raised, since Ray would print its traceback.
        """
        show_logs()
        try:
            self._rank = _load(rank, info, parts, threads, replicas_here)
        except GptjError as error:
            return error
        return self._rank.runner.blocks

    def follow(self, meeting: "Address", device: str) -> None:
        """Join the leader's process group, and run its steps for ever."""
        self._rank.links.join(meeting, ray.util.get_node_ip_address(), device)
        self._rank.follow()


def _start_actor(settings: EngineSettings, rank: int) -> Any:
    where: Any
    if group := ray.util.get_current_placement_group():
        where = PlacementGroupSchedulingStrategy(group, rank)
    else:
        where = here_if_possible()
    gpus = int(settings.device == "cuda")
    return (
        ray.remote(Follower).options(num_cpus=0, num_gpus=gpus, scheduling_strategy=where).remote()
    )


def _load(rank: int, info: ModelInfo, parts: list[Any], threads: int, replicas_here: int) -> "Rank":
    import_engine()
    import torch

    from serve_app.model.parallel.rank import Rank
    from serve_app.model.precision import torch_dtype

    torch.set_num_threads(threads)
    layout = RankLayout.of(rank, info.settings)
    own = fetch_parts(parts[index] for index in layout.parts(info.config))
    return Rank(layout, info.config, own, torch_dtype(info.dtype), info.settings, replicas_here)


def _loaded_blocks(rank: int, load: Any) -> int:
    """Wait for a follower to load, and return its number of KV blocks or raise its error."""
    try:
        outcome: int | GptjError = ray.get(load)
    except ray.exceptions.RayError as error:
        # A GptjError would end the application, but Serve should retry after losing a node.
        raise RuntimeError(_explain(rank, error)) from error
    if isinstance(outcome, GptjError):
        raise outcome
    return outcome


def _explain(rank: int, error: Exception) -> str:
    if isinstance(error, ray.exceptions.RayTaskError):
        return f"rank {rank} failed: {error.cause!r}"
    return f"rank {rank} died"


def _end(actors: list[Any]) -> None:
    for actor in actors:
        ray.kill(actor)
