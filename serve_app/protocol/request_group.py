"""The running requests of one call, and the queue by which their outputs come back."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from serve_app.errors import GptjError
from serve_app.protocol.messages import Output, Request


class OutputQueue:
    """A queue of outputs from any thread to one reader, which is a coroutine or a thread."""

    def __init__(self) -> None:
        self.failure: GptjError | None = None
        self._outputs: deque[Output] = deque()
        self._has_news = False
        self._wake_reader: Callable[[], None] = lambda: None

    def put(self, outputs: Iterable[Output]) -> None:
        """Add outputs and wake the reader. An empty list wakes the reader too."""
        self._outputs.extend(outputs)
        self._has_news = True
        self._wake_reader()

    def fail(self, failure: GptjError) -> None:
        """Make the reader raise `failure`, once it has taken the outputs put so far."""
        self.failure = self.failure or failure
        self._wake_reader()

    async def take(self) -> list[Output]:
        """Wait for a `put`, and return all the outputs that have been put since the last `take`."""
        if not self._has_news:
            woken = asyncio.Event()
            loop = asyncio.get_running_loop()
            thread = threading.get_ident()

            def wake() -> None:
                if threading.get_ident() == thread:
                    woken.set()
                    return
                with suppress(RuntimeError):  # The reader's loop has closed.
                    loop.call_soon_threadsafe(woken.set)

            self._wake_reader = wake
            while not (self._has_news or self.failure):
                await woken.wait()
                woken.clear()
        return self._take_all()

    def take_blocking(self) -> list[Output]:
        """Block until a `put`, and return the new outputs. This is `take` without an event loop."""
        woken: SimpleQueue[None] = SimpleQueue()  # threading.Event is several times slower.
        self._wake_reader = partial(woken.put, None)
        while not (self._has_news or self.failure):
            woken.get()
        return self._take_all()

    def _take_all(self) -> list[Output]:
        if self.failure and not self._has_news:
            raise self.failure
        self._wake_reader = lambda: None
        self._has_news = False
        return [self._outputs.popleft() for _ in range(len(self._outputs))]


class RequestGroup(OutputQueue):
    """The requests of one call, and their output queue.

    It counts the finished choices, and keeps the tokens of unfinished requests, so that they can be
    resumed on another replica.
    """

    def __init__(self, requests: Sequence[Request]) -> None:
        super().__init__()
        self.requests = {request.id: request for request in requests}
        self.unfinished = {request.id: request.unfinished_choices for request in requests}
        """Maps the id of each unfinished request to the number of its choices yet to finish.

        It follows the outputs that have been put, of which the reader may have taken fewer.
        """
        self.started = time.monotonic()
        self._has_all_outputs = not requests
        self._delivered: dict[str, dict[int, Output]] = {}

    def put(self, outputs: Iterable[Output]) -> None:
        for output in outputs:
            self._record(output)
            self._outputs.append(output)
        # Set only once the last output is queued, or the reader could stop too soon.
        self._has_all_outputs = not self.unfinished
        super().put(())

    @property
    def first(self) -> Request:
        """The first request, whose API key and priority are those of the whole group."""
        return next(iter(self.requests.values()))

    def remainder(self, request_id: str) -> Request:
        """Return a copy of a request that resumes after the outputs delivered so far."""
        return self.requests[request_id].after(self._delivered.get(request_id, {}).values())

    async def stream(self) -> AsyncIterator[list[Output]]:
        """Yield lists of outputs as they arrive, until every request has ended."""
        while not self._has_all_outputs or self._outputs:
            yield await self.take()

    def stream_blocking(self) -> Iterator[Output]:
        """Yield the outputs one by one until every request has ended, with no event loop."""
        while not self._has_all_outputs or self._outputs:
            yield from self.take_blocking()

    def _record(self, output: Output) -> None:
        """Count an output's choice if it has finished, and keep its tokens for `remainder`.

        Nothing is kept from a request's last output, since the request cannot be resumed after it.
        """
        if output.request_id not in self.unfinished:
            return
        if output.finish_reason:
            self.unfinished[output.request_id] -= 1
            if output.finish_reason == "error" or not self.unfinished[output.request_id]:
                del self.unfinished[output.request_id]
                return
        choices = self._delivered.setdefault(output.request_id, {})
        if output.index not in choices:
            choices[output.index] = Output(request_id=output.request_id, index=output.index)
        choice = choices[output.index]
        choice.token_ids += output.token_ids
        choice.scores += output.scores
        choice.finish_reason = output.finish_reason
