"""The thread that owns and steps an engine, for a replica, a batch job or `LLM`."""

import logging
import math
import os
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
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
    """Steps an engine while it has work, and routes each output to its request's queue.

    Every method is safe to call from any thread.
    """

    def __init__(
        self,
        build: Callable[[], "Engine"],
        stall_timeout: float = math.inf,
        abandon: Callable[[], None] = lambda: None,
    ) -> None:
        """Start the thread, and wait while it calls `build`.

        The engine is built on the thread that steps it, so that CUDA graphs are recorded where they
        are replayed, and the CPU kernels start only one pool of threads. If Ctrl-C interrupts the
        wait, `abandon` is called, which should make `build` end early.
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
        """The number of layers run so far, and the time at which `check` last saw it change."""
        self._stats_taken = 0.0
        built: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._main, args=(build, built), name="engine", daemon=True
        )
        try:
            self._thread.start()
            built.result()
        except KeyboardInterrupt:
            abandon()
            self.stop()  # A process that exits while a thread is inside torch aborts.
            raise

    async def run(self, requests: Sequence[Request]) -> AsyncGenerator[list[Output], None]:
        """Run requests and yield their outputs, as `EngineClient.run` does.

        The first item is an empty list, which says that the requests were accepted.
        """
        with self.running(requests) as group:
            yield []
            async for outputs in group.stream():
                yield outputs

    @contextmanager
    def running(self, requests: Sequence[Request]) -> Iterator[RequestGroup]:
        """Submit the requests as one group, and abort the unfinished ones on leaving the block.

        If any request cannot fit the engine, this raises RequestError and submits none.
        """
        for request in requests:
            self.engine.check(request)
        group = RequestGroup(requests)
        self.open(group)
        try:
            self.submit(group, requests)
            yield group
        finally:
            self.release(group, group.requests)

    def open(self, queue: OutputQueue) -> None:
        """Register an output queue for `submit`. The queue gets an error if the engine stops."""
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
        """Add requests, and then abort the queue's requests with the ids in `aborts`.

        The requests must have passed `Engine.check`. The change is made between two steps.
        """
        self._commands.put(partial(self._change, queue, requests, aborts))

    def release(self, queue: OutputQueue, ids: Iterable[str] | None = None) -> None:
        """Unregister a queue and abort its unfinished requests. Call this once for every `open`.

        `ids` are those of all the queue's requests. Without them, every request is searched.
        """
        # No lock is taken, since the garbage collector may close a stream on any thread.
        self._open.discard(queue)
        self._commands.put(lambda: self._change(queue, (), list(ids or self._owners)))

    def check(self) -> None:
        """Raise UnavailableError if the engine has died or stalled, either of which is permanent.

        A step has stalled if no layer has ended for `stall_timeout` seconds. A step that exceeds
        the token budget is allowed proportionally longer.
        """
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
        """Call `close` and wait for the current step, since exiting mid-step may crash.

        Return whether the thread has ended. That is False when the engine's own thread calls this,
        and in a forked process, which has no such thread.
        """
        if os.getpid() != self._process:
            return False
        self.close()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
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
                # Run only the commands queued so far, or a flood of them could starve the steps.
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
        """Add requests and abort others, on the engine's thread. This is the work of `submit`."""
        for request in requests:
            # An ingress that lost its connection may resend a request that is still running.
            if earlier := self._owners.get(request.id):
                self._change(earlier, (), [request.id])
                earlier.fail(UnavailableError("the request was sent again"))
            self._owners[request.id] = queue
            self.engine.add(request)
        for request_id in aborts:
            if self._owners.get(request_id) is queue:
                del self._owners[request_id]
                self.engine.abort(request_id)
