"""Sends a prompt to the replica that has its prefix in cache, unless that one is busier."""

import random
from collections import OrderedDict
from typing import Any

from ray.serve.request_router import (
    PendingRequest,
    ReplicaID,
    ReplicaResult,
    RequestRouter,
    RunningReplica,
)

from serve_app.protocol.messages import Request

_STRIDE = 64
"""A shared prefix shorter than this many tokens saves too little to steer by."""
_REMEMBERED = 32768
_SPARE_REQUESTS = 4
_SPARE_SHARE = 0.25


def prefix_keys(request: Request) -> tuple[int, ...]:
    """A key for each longer and longer prefix. A collision costs a cache miss, no more."""
    key, keys = hash(request.options.soft_prompt), []
    for end in range(_STRIDE, len(request.prompt) + 1, _STRIDE):
        key = hash((key, request.prompt[end - _STRIDE : end]))
        keys.append(key)
    return tuple(keys)


class PrefixRouter(RequestRouter):
    def initialize_state(self, **_: Any) -> None:
        self._homes: OrderedDict[int, ReplicaID] = OrderedDict()

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """Groups in order of preference. Serve takes the shortest queue in the first with room."""
        anyone = random.sample(candidate_replicas, len(candidate_replicas))
        if pending_request is None:
            return [anyone]
        pending_request.routing_context.should_backoff = True
        home = self._home(pending_request.kwargs.get("prefix", ()))
        if home is None:
            return [anyone]
        least = min(map(self._queue, anyone))
        busier = self._queue(home) > least * (1 + _SPARE_SHARE) + _SPARE_REQUESTS
        return [anyone] if busier else [[home], anyone]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: ReplicaResult | None
    ) -> None:
        for key in pending_request.kwargs.get("prefix", ()):
            self._homes[key] = replica_id
            self._homes.move_to_end(key)
        while len(self._homes) > _REMEMBERED:
            self._homes.popitem(last=False)

    def _home(self, keys: tuple[int, ...]) -> RunningReplica | None:
        for key in reversed(keys):
            if key in self._homes and self._homes[key] in self.curr_replicas:
                return self.curr_replicas[self._homes[key]]
        return None

    def _queue(self, replica: RunningReplica) -> int:
        return self.replica_queue_len_cache.get(replica.replica_id) or 0
