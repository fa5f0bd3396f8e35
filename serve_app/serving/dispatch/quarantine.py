"""Keeps a request that crashes replicas from crashing all of them."""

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
    """The id of the node on which the call's replica died."""


class Quarantine:
    """Restricts the replicas that a call may use after one of its replicas has died.

    The call may have caused the crash, so it is kept off the longest-running replica, which
    therefore always survives. If only that replica is left, the call waits for the replacement.
    Calls on their last attempt run one at a time, so that an innocent call is not given up merely
    for sharing replicas with the guilty one.
    """

    def __init__(self, max_resumes: int) -> None:
        self._max_resumes = max_resumes
        self.losses: Counter[RequestGroup] = Counter()
        self.suspects: dict[RequestGroup, _Suspicion] = {}
        self._on_last_attempt: RequestGroup | None = None
        self._fleet_size = 0
        """The number of replicas at the latest loss, which Serve will restore."""

    def record_loss(self, group: RequestGroup, loss: ReplicaLostError, fleet_size: int) -> bool:
        """Record that the call lost a replica, and return whether it may be resumed."""
        self._fleet_size = fleet_size
        self.losses[group] += 1
        if not loss.blameless:
            self.suspects[group] = _Suspicion(time.monotonic() + _SECONDS_FOR_RECOVERY, loss.node)
        return self.losses[group] <= self._max_resumes

    def allowed(self, group: RequestGroup, ready: list[str]) -> list[str]:
        """Return the replicas in `ready`, which is ordered oldest first, that the call may use."""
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
        """Clear the calls whose replica was on a dead node, since no request kills a machine."""
        self.suspects = {
            group: suspicion
            for group, suspicion in self.suspects.items()
            if suspicion.node not in dead_nodes
        }

    def forget(self, group: RequestGroup) -> bool:
        """Drop a call that has ended, and return whether other calls may have waited for it."""
        self.losses.pop(group, None)
        self.suspects.pop(group, None)
        if self._on_last_attempt is not group:
            return False
        self._on_last_attempt = None
        return True

    def _is_last_attempt(self, group: RequestGroup) -> bool:
        # With only one resume, every group of a lost replica would have to go alone.
        return self._max_resumes > 1 and self.losses[group] == self._max_resumes
