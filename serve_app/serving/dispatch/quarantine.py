"""Keeps a request that kills replicas from killing them all."""

import time
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from serve_app.protocol.request_group import RequestGroup
from serve_app.serving.dispatch.replica_client import ReplicaLostError

_SECONDS_FOR_RECOVERY = 120


class _Suspicion(NamedTuple):
    until: float
    node: str
    """Where its replica was lost."""


class Quarantine:
    """Says which replicas a group may use once it has been on one that was lost.

    The group may be what killed that replica, so it is kept off the longest-running one, which
    then always survives. With only that one left, it waits for the replacement. Groups on their
    last attempt go one at a time, so that those which only shared a killer's replicas survive it.
    """

    def __init__(self, max_resumes: int) -> None:
        self._max_resumes = max_resumes
        self.losses: Counter[RequestGroup] = Counter()
        self.suspects: dict[RequestGroup, _Suspicion] = {}
        self._on_last_attempt: RequestGroup | None = None
        self._fleet_size = 0
        """As it was at the latest loss, and so will be again."""

    def record_loss(self, group: RequestGroup, loss: ReplicaLostError, fleet_size: int) -> bool:
        """Returns whether the group may be resumed."""
        self._fleet_size = fleet_size
        self.losses[group] += 1
        if not loss.blameless:
            self.suspects[group] = _Suspicion(time.monotonic() + _SECONDS_FOR_RECOVERY, loss.node)
        return self.losses[group] <= self._max_resumes

    def allowed(self, group: RequestGroup, ready: list[str]) -> list[str]:
        """Those of the ready replicas, which come oldest first, that the group may use."""
        if self._is_last_attempt(group) and self._on_last_attempt not in (None, group):
            return []
        is_suspect = group in self.suspects and self.suspects[group].until > time.monotonic()
        if is_suspect and max(self._fleet_size, len(ready)) > 1:
            return ready[1:]
        return ready

    def note_placed(self, group: RequestGroup) -> None:
        if self._is_last_attempt(group):
            self._on_last_attempt = group

    def acquit(self, dead_nodes: Collection[str]) -> None:
        """No request kills a whole machine, so a loss on one of these was nobody's fault."""
        self.suspects = {
            group: suspicion
            for group, suspicion in self.suspects.items()
            if suspicion.node not in dead_nodes
        }

    def forget(self, group: RequestGroup) -> bool:
        """For a group that has ended. Returns whether others may have been waiting for that."""
        self.losses.pop(group, None)
        self.suspects.pop(group, None)
        if self._on_last_attempt is not group:
            return False
        self._on_last_attempt = None
        return True

    def _is_last_attempt(self, group: RequestGroup) -> bool:
        # With only one resume, every group of a lost replica would have to go alone.
        return self._max_resumes > 1 and self.losses[group] == self._max_resumes
