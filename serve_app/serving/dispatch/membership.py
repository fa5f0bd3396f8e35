"""Serve copies its router's module by value, so nothing else may live in this one."""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from serve_app.serving.dispatch.discovery import replicas_changed


class MembershipRouter(RequestRouter):
    """Tells the ingress which replicas run. It routes only the call that wakes the first."""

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
