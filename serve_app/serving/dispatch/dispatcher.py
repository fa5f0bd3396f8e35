"""Places requests on replicas, and resumes them from the tokens already sent if one is lost."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence

from serve_app.errors import GptjError, ModelReplacedError, UnavailableError
from serve_app.protocol.messages import Output, Request
from serve_app.protocol.request_group import RequestGroup
from serve_app.serving.dispatch.fairness import has_room, in_placing_order
from serve_app.serving.dispatch.quarantine import Quarantine
from serve_app.serving.dispatch.replica_client import ReplicaClient, ReplicaLostError
from serve_app.serving.dispatch.replica_set import ReplicaSet
from serve_app.serving.dispatch.router import Router

logger = logging.getLogger(__name__)


class Dispatcher:
    """An ingress's queue, in which requests wait until a replica has room."""

    def __init__(
        self,
        router: Router,
        max_resumes: int,
        on_resume: Callable[[], None],
        silence_timeout: float = math.inf,
    ) -> None:
        self._router = router
        self._on_resume = on_resume
        self.replicas = ReplicaSet(self._place_waiting, self._resume, silence_timeout)
        self.quarantine = Quarantine(max_resumes)
        self.needs_replica = asyncio.Event()
        """Set while requests wait and no replica is ready."""
        self._waiting: dict[RequestGroup, deque[Request]] = {}
        self._accepted: set[RequestGroup] = set()
        """The groups whose every request is known to fit some replica."""

    async def run(self, requests: Sequence[Request]) -> AsyncGenerator[list[Output], None]:
        """Queue one call's requests and yield their outputs, as `EngineClient.run` describes."""
        group = RequestGroup(requests)
        self._waiting[group] = deque(requests)
        try:
            self._place([group])
            async for outputs in group.stream():
                yield outputs
        finally:
            self._waiting.pop(group, None)
            self._accepted.discard(group)
            held_others_up = self.quarantine.forget(group)
            if group.unfinished or held_others_up:
                self.replicas.abort(group)

    def heartbeat(self) -> None:
        """Send each replica a heartbeat with its share of the tokens that wait here."""
        waiting = (request for requests in self._waiting.values() for request in requests)
        self.replicas.heartbeat(sum(request.expected_load for request in waiting))

    def fail_waiting(self, failure: GptjError) -> None:
        for group in list(self._waiting):
            self._fail(group, failure)

    def _place_waiting(self) -> None:
        # The new order is stored, or a key's urgent calls could reuse its early position for ever.
        groups = in_placing_order(list(self._waiting))
        self._waiting = {group: self._waiting[group] for group in groups}
        self._place(groups)

    def _place(self, groups: list[RequestGroup]) -> None:
        ready = self.replicas.ready
        if ready:
            for group in groups:
                self._place_group(group)
            for client in ready.values():
                client.flush()
        if self.replicas.gone_for_good:
            self.fail_waiting(ModelReplacedError("the model is being replaced; ask again"))
        if self._waiting and not ready:
            self.needs_replica.set()
        else:
            self.needs_replica.clear()

    def _place_group(self, group: RequestGroup) -> None:
        """Send as many of a call's waiting requests as the replicas have room for."""
        ready = self.replicas.ready
        waiting = self._waiting[group]
        allowed = self.quarantine.allowed(group, list(ready))
        while waiting and (free := [name for name in allowed if has_room(ready[name], group)]):
            request = waiting[0]
            largest = max(client.capacity for client in ready.values())
            unchecked = [request] if group in self._accepted else waiting
            if refusal := next(filter(None, map(largest.refusal, unchecked)), None):
                self._fail(group, refusal)
                return
            loads = {
                name: len(ready[name].in_flight)
                for name in free
                if ready[name].capacity == largest or not ready[name].capacity.refusal(request)
            }
            if not loads:
                return
            ready[self._router.choose(request, loads)].add(group, waiting.popleft())
            self.quarantine.note_placed(group)
            if group not in self._accepted and request.stream:
                group.put([])  # This tells the HTTP layer that the call is accepted.
            self._accepted.add(group)
        if not waiting:
            del self._waiting[group]

    def _resume(self, client: ReplicaClient, loss: ReplicaLostError, fleet_size: int) -> None:
        """Put a lost replica's requests back at the front of the queue."""
        resumed = {group: self._waiting.pop(group, deque()) for group in client.groups}
        for request_id, (group, _) in reversed(client.in_flight.items()):
            resumed[group].appendleft(group.remainder(request_id))
        self._waiting = resumed | self._waiting
        for group in resumed:
            if group.failure:  # The caller will see the failure, and abort the other requests.
                del self._waiting[group]
            elif self.quarantine.record_loss(group, loss, fleet_size):
                logger.warning("id=%s is resumed: %s", group.first.group_id, loss)
                self._on_resume()
            else:
                losses = self.quarantine.losses[group]
                problem = f"the request lost its replica {losses} time(s), and was given up"
                self._fail(group, UnavailableError(problem))

    def _fail(self, group: RequestGroup, failure: GptjError) -> None:
        group.fail(failure)
        del self._waiting[group]
