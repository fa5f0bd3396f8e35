"""Keeps an ingress informed of the replicas that Ray Serve is running."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import Any

import ray
from ray.exceptions import RayError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import RunningReplica

from serve_app.errors import UnavailableError
from serve_app.serving.dispatch.dispatcher import Dispatcher
from serve_app.serving.dispatch.replica_client import HEARTBEAT_SECONDS, RayTransport
from serve_app.serving.fleet import Fleet

_SECONDS_BETWEEN_WAKINGS = 0.25
_SECONDS_TO_MEET = 10
_POLL_SECONDS = 0.05
_watchers: list[Callable[[list[RunningReplica]], object]] = []
"""A global, because Serve constructs `MembershipRouter` and cannot give it the ingress."""


class ReplicaDiscovery:
    """Passes Serve's list of replicas to the dispatcher, and asks Serve for one if it has none."""

    def __init__(self, dispatcher: Dispatcher, fleet: Fleet, model: str) -> None:
        self._dispatcher = dispatcher
        self._fleet = fleet
        self._model = model
        self._changes: asyncio.Queue[list[RunningReplica]] = asyncio.Queue()
        self._informed = asyncio.Event()

    async def keep(self, replicas: DeploymentHandle[Any]) -> None:
        """Follow Serve's replicas and send heartbeats, for as long as the ingress lives."""
        loop = asyncio.get_running_loop()
        dispatcher = self._dispatcher
        tell = self._changes.put_nowait
        _watchers.append(lambda now: loop.call_soon_threadsafe(tell, now, context=Context()))
        wake = replicas.options(method_name="wake")  # This makes Serve start the router.
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_members())
            tasks.create_task(self._wake_when_needed(wake))
            tasks.create_task(self._acquit_on_dead_nodes())
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                if dispatcher.replicas.superseded or dispatcher.needs_replica.is_set():
                    await self._ask_if_superseded()
                dispatcher.heartbeat()

    async def wait_for_turn(self) -> None:
        """In an update, wait until the new model has at least as many replicas as the old one.

        Until this returns, the new ingress is not ready, so the old ingresses go on serving.
        """
        dispatcher = self._dispatcher
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_MEET):
                await self._informed.wait()
                while dispatcher.replicas.undecided:
                    await asyncio.sleep(_POLL_SECONDS)
        while len(dispatcher.replicas.foreign) > len(dispatcher.replicas.ready):
            await asyncio.sleep(_POLL_SECONDS)

    async def _follow_members(self) -> None:
        while True:
            running = await self._changes.get()
            await self._ask_if_superseded()
            self._dispatcher.replicas.set_members(
                {one.replica_id.unique_id: RayTransport(one, self._model) for one in running}
            )
            self._informed.set()

    async def _ask_if_superseded(self) -> None:
        if wanted := await self._fleet.wanted_model():
            self._dispatcher.replicas.superseded = wanted != self._model

    async def _acquit_on_dead_nodes(self) -> None:
        """Lift the quarantine of requests whose replica turns out to have died with its machine.

        Ray reports a replica's death before it learns that the machine is lost, so this polls.
        """
        quarantine = self._dispatcher.quarantine
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if quarantine.suspects:
                nodes = await asyncio.to_thread(ray.nodes)
                quarantine.acquit({node["NodeID"] for node in nodes if not node["Alive"]})

    async def _wake_when_needed(self, wake: DeploymentHandle[Any]) -> None:
        while await self._dispatcher.needs_replica.wait():
            try:
                await wake.remote()
            except DeploymentUnavailableError:
                problem = "no replica could be started; the server's log says why"
                self._dispatcher.fail_waiting(UnavailableError(problem))
            except RayError:
                pass  # That replica died; the next call waits for another.
            await asyncio.sleep(_SECONDS_BETWEEN_WAKINGS)


def replicas_changed(running: list[RunningReplica]) -> None:
    """Pass Serve's new list of replicas to this process's ingress. Any thread may call this."""
    for watch in _watchers:
        watch(running)
