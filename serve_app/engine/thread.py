"""The thread that owns an engine. A replica, a batch job and `LLM` all drive theirs with it."""

import logging
import math
import os
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING

from serve_app.errors import UnavailableError
from serve_app.protocol.messages import Output, Request
from serve_app.protocol.request_group import OutputQueue, RequestGroup

if TYPE_CHECKING:
    from serve_app.engine.engine import Engine

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_STATS = 0.2


class EngineThread:
    """Steps an engine for as long as it has work. Every method is safe from any thread."""

    def __init__(self, build: Callable[[], "Engine"], stall_timeout: float = math.inf) -> None:
        """Waits while the thread calls `build`.

        CUDA graphs are so recorded where they are replayed, and there is one team of CPU threads.
        """
        self.stall_timeout = stall_timeout
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._open: set[OutputQueue] = set()
        self._failure: str | None = None
        self._owners: dict[str, OutputQueue] = {}
        """Maps the id of each unfinished request to the queue that gets its outputs."""
        self._step_started: float | None = None
        self._progress = (0, 0.0)
        self._stats_taken = 0.0
        built: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._main, args=(build, built), name="engine", daemon=True
        )
        self._thread.start()
        built.result()

    async def run(self, requests: Sequence[Request]) -> AsyncGenerator[list[Output], None]:
        """As `EngineClient.run`, on this one engine."""
        with self.running(requests) as group:
            yield []
            async for outputs in group.stream():
                yield outputs

    @contextmanager
    def running(self, requests: Sequence[Request]) -> Iterator[RequestGroup]:
        """Begins the requests, unless one cannot fit. Leaving aborts whatever is unfinished."""
        for request in requests:
            self.engine.check(request)
        group = RequestGroup(requests)
        self.open(group)
        try:
            self.submit(group, requests)
            yield group
        finally:
            self.release(group)

    def open(self, queue: OutputQueue) -> None:
        """Register a queue for `submit`, so that it fails if the engine does."""
        if os.getpid() != self._process:
            raise UnavailableError(
                "the engine's thread did not survive the fork of this process. Load the model in "
                "the process that uses it, or share it between threads, whose calls are batched"
            )
        with self._lock:
            if self._failure:
                raise UnavailableError(self._failure)
            self._open.add(queue)

    def submit(
        self, queue: OutputQueue, requests: Sequence[Request], aborts: Sequence[str] = ()
    ) -> None:
        """Add requests, which must fit the engine, and then abort those with these ids."""
        self._commands.put(partial(self._change, queue, requests, aborts))

    def release(self, queue: OutputQueue) -> None:
        """Abort whatever is unfinished. Call it once for every `open`."""
        # It takes no lock, since the garbage collector may close a stream on any thread.
        self._open.discard(queue)
        self._commands.put(lambda: self._change(queue, (), list(self._owners)))

    def check(self) -> None:
        """Raise if the engine has died or stalled, either of which is final."""
        now = time.monotonic()
        started = self._step_started
        if (layers := self.engine.runner.progress()) != self._progress[0]:
            self._progress = (layers, now)
        allowed = self.stall_timeout * max(self.engine.step_size, 1)
        if started is not None and now - max(started, self._progress[1]) > allowed:
            self.close(f"the engine stalled for over {allowed:g} s in one layer")
        if self._failure:
            raise UnavailableError(self._failure)

    def close(self, reason: str = "the engine was stopped") -> None:
        """Fail every open queue and let the thread end after its current step."""
        with self._lock:
            self._failure = self._failure or reason
            queues = self._open
            self._open = set()
        for queue in list(queues):
            queue.fail(UnavailableError(self._failure))
        self._commands.put(lambda: None)

    def stop(self) -> bool:
        """Close it, and wait for its step. A process that exits in the middle of one may abort.

        Returns whether the thread has ended. It cannot wait for itself, and a fork has none.
        """
        if os.getpid() != self._process:
            return False
        self.close()
        if threading.current_thread() is not self._thread:
            self._thread.join()
        return not self._thread.is_alive()

    def _main(self, build: Callable[[], "Engine"], built: Future[None]) -> None:
        try:
            self.engine = build()
            self.stats = self.engine.stats()
        except BaseException as error:
            built.set_exception(error)
            return
        built.set_result(None)
        try:
            while not self._failure:
                if not self.engine.busy:
                    self._commands.get()()
                # Only those that are there now, or a flood of them could keep steps from running.
                for _ in range(self._commands.qsize()):
                    self._commands.get()()
                if self.engine.busy and not self._failure:
                    self._step()
                now = time.monotonic()
                if not self.engine.busy or now - self._stats_taken > _SECONDS_BETWEEN_STATS:
                    self.stats = self.engine.stats()
                    self._stats_taken = now
        except BaseException as error:
            logger.exception("The engine died")
            self.close(f"the engine died of {type(error).__name__}")

    def _step(self) -> None:
        self._step_started = time.monotonic()
        outputs = self.engine.step()
        self._step_started = None
        shares: dict[OutputQueue, list[Output]] = {}
        for output in outputs:
            shares.setdefault(self._owners[output.request_id], []).append(output)
        for output in outputs:
            if output.finish_reason and not self.engine.is_unfinished(output.request_id):
                self._owners.pop(output.request_id, None)
        for queue, share in shares.items():
            queue.put(share)

    def _change(
        self, queue: OutputQueue, requests: Sequence[Request], aborts: Sequence[str]
    ) -> None:
        for request in requests:
            # A reader that lost its connection may be back before its first try was dropped.
            if earlier := self._owners.get(request.id):
                self._change(earlier, (), [request.id])
                earlier.fail(UnavailableError("the request was sent again"))
            self._owners[request.id] = queue
            self.engine.add(request)
        for request_id in aborts:
            if self._owners.get(request_id) is queue:
                del self._owners[request_id]
                self.engine.abort(request_id)
