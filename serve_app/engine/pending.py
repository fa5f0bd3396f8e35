"""Requests that cannot begin until their grammar is compiled, or their adapter has a slot."""

import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from serve_app.engine.decoding.grammar import Compiler, Cursor
from serve_app.engine.request_state import RequestState
from serve_app.engine.scheduling.adapter_slots import AdapterSlots
from serve_app.model.adapters.weights import NO_ADAPTER
from serve_app.protocol.input_processor import InputProcessor
from serve_app.protocol.messages import Output, Request

_SECONDS_TO_WAIT = 0.005


class PendingRequests:
    """Holds requests back from the scheduler until their grammar and adapter are ready."""

    def __init__(self, processor: InputProcessor, adapters: AdapterSlots) -> None:
        self._processor = processor
        self._adapters = adapters
        self._compiler = Compiler(processor)
        self.requests: dict[str, Request] = {}
        self._arrivals: dict[str, float] = {}
        self._compiling: dict[str, Future[list[Cursor]]] = {}

    def add(self, request: Request) -> None:
        self.requests[request.id] = request
        self._arrivals[request.id] = time.monotonic()
        if request.grammar:
            self._compiling[request.id] = self._compiler.cursors(request)

    def drop(self, request_id: str) -> None:
        self.requests.pop(request_id, None)
        self._arrivals.pop(request_id, None)
        if cursors := self._compiling.pop(request_id, None):
            cursors.cancel()

    def wait_briefly(self) -> None:
        """Wait up to 5 ms for a grammar or an adapter, so that an idle engine does not spin."""
        coming: list[Future[Any]] = [*self._compiling.values(), *self._adapters.fetching.values()]
        wait([one for one in coming if not one.done()], _SECONDS_TO_WAIT, FIRST_COMPLETED)

    def take_ready(self) -> Iterator[RequestState | Output]:
        """Remove each ready or failed request, and yield its state or its error output."""
        for request in list(self.requests.values()):
            if outcome := self._outcome(request):
                self.drop(request.id)
                yield outcome
        self._adapters.end_round({request.adapter for request in self.requests.values()})

    def _outcome(self, request: Request) -> RequestState | Output | None:
        """Return the request's state if it is ready, its error if it failed, or None to wait."""
        cursors = self._compiling.get(request.id)
        adapter = request.adapter
        if cursors and not cursors.done():
            return None
        error = cursors.exception() if cursors else None
        if error := error or (self._adapters.failure(adapter) if adapter else None):
            return Output(
                request_id=request.id, finish_reason="error", error=str(error) or repr(error)
            )
        if (slot := self._adapters.claim(adapter) if adapter else NO_ADAPTER) is None:
            return None
        state = RequestState(request, self._processor, cursors.result() if cursors else [], slot)
        state.timing.arrival = self._arrivals[request.id]
        return state
