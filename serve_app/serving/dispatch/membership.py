"""The request router through which an ingress learns of its replicas.

Serve pickles a router's module by value, so nothing else may live in this file.
"""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from serve_app.serving.dispatch.discovery import replicas_changed


class MembershipRouter(RequestRouter):
    """Reports the running replicas to the ingress. It routes only the calls to `Replica.wake`."""

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        replicas_changed(replicas)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request:
            pending_request.routing_context.should_backoff = True
        return [candidate_replicas]
