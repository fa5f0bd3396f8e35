"""The Ingress deployment, which answers HTTP and Serve handles. It imports no torch."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import Any

from ray.serve.handle import DeploymentHandle
from ray.util import get_node_ip_address
from starlette.types import ASGIApp, Message, Scope

from serve_app.api.activity import CallRecord, FleetStatus, RecentCalls, Window
from serve_app.api.application import create_app
from serve_app.api.watching import Watchlist
from serve_app.cluster.process import calm_garbage_collector
from serve_app.errors import GptjError, OverloadedError, UnavailableError
from serve_app.protocol.calls.handle_wire import SocketAddress
from serve_app.protocol.messages import Output, Request
from serve_app.protocol.model_info import AdapterInfo, AdapterStatus, ModelInfo
from serve_app.serving.dispatch.discovery import ReplicaDiscovery
from serve_app.serving.dispatch.dispatcher import Dispatcher
from serve_app.serving.dispatch.fairness import Admission
from serve_app.serving.dispatch.router import Router
from serve_app.serving.fleet import Fleet
from serve_app.serving.handle_calls import HandleCalls
from serve_app.serving.handle_socket import HandleListener
from serve_app.serving.handover import hand_over, reply_of
from serve_app.serving.launcher.notes import StartNotes
from serve_app.serving.listener import Listener
from serve_app.serving.metrics import Family, IngressMetrics, page_of
from serve_app.serving.weights import Weights
from serve_app.settings.api import ApiSettings
from serve_app.settings.deployment import DeploymentSettings

_POLL_SECONDS = 0.1
_SECONDS_FOR_METRICS = 2
_SECONDS_FOR_ADAPTERS = 10
_SECONDS_BETWEEN_ADAPTER_CHECKS = 5


class Ingress:
    """Runs the HTTP application, and is the `EngineClient` through which that reaches replicas."""

    async def __init__(  # type: ignore[misc]
        self,
        weights: Weights,
        replicas: DeploymentHandle[Any],
        api: ApiSettings,
        settings: DeploymentSettings,
        notes: StartNotes,
        own_connections: int,
    ) -> None:
        """If `own_connections` is not 0, run an HTTP server that accepts that many connections."""
        async with notes.constructing():
            self._settings = settings
            self._weights = weights
            self._notes = notes
            self._fleet = Fleet(replicas.app_name, replicas.deployment_name)
            self._metrics = IngressMetrics()
            self._dispatcher = Dispatcher(
                Router(by_prefix=settings.prefix_routing),
                settings.max_resumes,
                self._metrics.resumes.inc,
                settings.silence_timeout,
            )
            self.watchlist = Watchlist()
            self._admission = Admission()
            self._recent = RecentCalls()
            self._adapters: dict[str, AdapterStatus] = {}
            self._draining = False
            self._app = create_app(
                self,
                api,
                settings.reader_timeout,
                proxied=not own_connections,
                count=self._count,
                successor=hand_over,
            )
            self._handle_calls = HandleCalls(self._app)
            self._handle_listener = HandleListener(self._app, get_node_ip_address())
            # The info is fetched now, so that serving does not depend on the weight owner later.
            # It is not awaited, so that /health answers during a long download.
            self._info = asyncio.create_task(self._fetch_info())
            discovery = ReplicaDiscovery(self._dispatcher, self._fleet, weights.fingerprint)
            self._upkeep = asyncio.gather(
                discovery.keep(replicas), weights.keep(), self._watch_adapters()
            )
            if notes.updating:
                await discovery.wait_for_turn()
            self._listener = None
            if own_connections:
                self._listener = Listener(self._app, settings, own_connections)
        calm_garbage_collector()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    async def reconfigure(self, key: str) -> None:
        """Do nothing. Serve requires this method beside a `user_config`, which `Tenancy` reads."""

    async def _fetch_info(self) -> ModelInfo | None:
        try:
            info: ModelInfo = await self._weights.ask("info")
        except GptjError as error:
            self._notes.say("failure", str(error))
            return None
        self._notes.announce(info.describe())
        return info

    async def info(self) -> ModelInfo:
        if info := await asyncio.shield(self._info):
            return info
        raise UnavailableError("the model could not be prepared; the server's log says why")

    async def folder_adapters(self) -> dict[str, AdapterStatus]:
        """Return each adapter folder's status, or the last one seen if the weight owner is down."""
        with suppress(GptjError, TimeoutError):
            async with asyncio.timeout(_SECONDS_FOR_ADAPTERS):
                self._adapters = await self._weights.ask("folder_adapters")
        return self._adapters

    async def _watch_adapters(self) -> None:
        """Poll `adapters_dir`, so that a broken folder is logged even if no request names it."""
        info = await asyncio.shield(self._info)
        while info and info.settings.adapters_dir:
            await self.folder_adapters()
            await asyncio.sleep(_SECONDS_BETWEEN_ADAPTER_CHECKS)

    async def folder_adapter(self, name: str) -> AdapterInfo | None:
        found: AdapterInfo | None = await self._weights.ask("folder_adapter", name)
        return found

    async def ready(self) -> bool:
        if self._draining or not (self._info.done() and self._info.result()):
            return False
        wakes = self._settings.min_replicas == 0 and not self._dispatcher.replicas.members
        return bool(self._dispatcher.replicas.ready) or (wakes and await self._fleet.can_start())

    async def run(self, requests: Sequence[Request]) -> AsyncGenerator[list[Output], None]:
        if self._draining:
            raise UnavailableError("the server is shutting down")
        try:
            with self._admission.admit(requests, self.most_prompts()):
                async with aclosing(self._dispatcher.run(requests)) as batches:
                    async for outputs in batches:
                        self._metrics.observe(outputs)
                        yield outputs
        except OverloadedError:
            self._metrics.rejections.inc()
            raise

    def most_prompts(self) -> int:
        batches = [client.capacity.sequences for client in self._dispatcher.replicas.ready.values()]
        return sum(map(self._settings.queue_limit, batches or [0]))

    async def look(self, handle: str, abort: bool) -> str | None:
        if (text := self.watchlist.look(handle, abort)) is not None:
            return text
        answers = await self._fleet.ask_ingresses("look_here", handle, abort)
        return next((answer for answer in answers if answer is not None), None)

    async def look_here(self, handle: str, abort: bool) -> str | None:
        return self.watchlist.look(handle, abort)

    async def take_over(self, scope: Scope, body: bytes) -> AsyncGenerator[Message, None]:
        """Answer a request that an old ingress has forwarded, unless this ingress is old too."""
        if not self._dispatcher.replicas.superseded:
            async with aclosing(reply_of(self._app, scope, body)) as messages:
                async for message in messages:
                    yield message

    async def answer_requests(self, batch: list[Any]) -> AsyncGenerator[list[Any], None]:
        """Answer a batch of requests from a `Client` that holds this deployment's handle."""
        async with aclosing(self._handle_calls.answer(batch)) as replies:
            async for parts in replies:
                yield parts

    async def socket_address(self) -> SocketAddress | None:
        """Return where a `Client` that holds this deployment's handle can reach this ingress."""
        return await self._handle_listener.address()

    async def abort_requests(self, request_ids: list[str]) -> None:
        self._handle_calls.abort(request_ids)

    def _count(self, call: CallRecord) -> None:
        self._metrics.count(call)
        self._recent.add(call)

    async def metrics(self) -> bytes:
        ingresses, replicas = await self._ask_everyone("metrics")
        return await asyncio.to_thread(page_of, [*ingresses, *replicas])

    async def status(self) -> FleetStatus:
        ingresses, replicas = await self._ask_everyone("status")
        info = self._info.result() if self._info.done() else None
        windows, in_flight = zip(*ingresses, strict=True)
        return FleetStatus(info, replicas, list(windows), sum(in_flight))

    async def status_here(self) -> tuple[str, tuple[Window, int]]:
        return self._metrics.process, (self._recent.window(), self._admission.prompts_in_flight)

    async def _ask_everyone(self, what: str) -> tuple[list[Any], list[Any]]:
        """Collect "metrics" or "status" from every ingress and every replica, as two lists.

        An answer that does not arrive in time is left out.
        """
        asked = [
            asyncio.wait_for(client.transport.ask(what), _SECONDS_FOR_METRICS)
            for client in self._dispatcher.replicas.ready.values()
        ]
        ingresses, replicas = await asyncio.gather(
            self._fleet.ask_ingresses(f"{what}_here"),
            asyncio.gather(*asked, return_exceptions=True),
        )
        by_process = dict([*ingresses, await getattr(self, f"{what}_here")()])
        answered = [answer for answer in replicas if not isinstance(answer, BaseException)]
        return list(by_process.values()), answered

    async def metrics_here(self) -> tuple[str, list[Family]]:
        self._set_gauges()
        return self._metrics.process, self._metrics.collect()

    def _set_gauges(self) -> None:
        self._metrics.in_flight.set(self._admission.prompts_in_flight)
        self._metrics.replicas.set(len(self._dispatcher.replicas.ready))
        self._metrics.failing_adapters.set(sum(bool(one.error) for one in self._adapters.values()))

    async def drain(self) -> None:
        """Refuse new requests and wait for the accepted ones."""
        self._draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain_timeout):
                while self._admission.prompts_in_flight:
                    await asyncio.sleep(_POLL_SECONDS)

    async def check_health(self) -> None:
        self._set_gauges()  # Ray drops a gauge that has not been set since its last export.
        if self._listener:
            self._listener.check()
        if self._info.done() and not self._info.result() and not self._notes.awaited():
            # Serve shows the cause, and the next ingress has the conversion tried again.
            raise UnavailableError(self._notes.heard("failure"))
        if self._upkeep.done():
            raise RuntimeError(
                "the ingress has lost track of the replicas"
            ) from self._upkeep.exception()

    async def __del__(self) -> None:
        """Finish our own connections, which Serve knows nothing of, when it retires the ingress."""
        listeners = [vars(self).pop(name, None) for name in ("_listener", "_handle_listener")]
        await asyncio.gather(*(listener.close() for listener in listeners if listener))
        if dispatcher := vars(self).get("_dispatcher"):
            # A replica that is stopping too would wait for our stream until it went silent.
            self._upkeep.cancel()
            dispatcher.replicas.superseded = False
            dispatcher.replicas.set_members({})
            await asyncio.sleep(_POLL_SECONDS)
