"""Calls an object's methods in a child process, with deadlines. A child that dies is replaced."""

import multiprocessing
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Protocol

from serve_app.errors import GptjError, first_line


class CallFailed(Exception):
    """A call raised an unexpected error, ended its process, or ran out of time."""


class TooSlow(CallFailed):
    """A call missed its deadline."""


class Hosted(Protocol):
    def is_broken(self) -> bool:
        """Return whether an error has left the process unfit for further calls."""


class Child:
    """A proxy for an object in a child process. The constructor takes a function that builds it."""

    def __init__(self, make: Callable[[], Hosted]) -> None:
        self._make = make
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, method: str, *arguments: Any, deadline: float) -> Any:
        """Call a method in the child, and return its result.

        `deadline` is a `time.monotonic()` value, and must leave time for a new child to start. A
        `GptjError` is meant for the user, and is raised unchanged. Other errors become
        `CallFailed`.
        """
        process, pipe = self._running or self._start()
        try:
            pipe.send((method, arguments))
            if not pipe.poll(max(deadline - time.monotonic(), 0)):
                self.close()
                raise TooSlow("it did not finish in time")
            result, error, broken = pipe.recv()
        except (EOFError, OSError):
            self.close()
            raise CallFailed(f"its process ended with status {process.exitcode}") from None
        if broken:
            self.close()
        if error:
            raise error
        return result

    def close(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            process.kill()
            process.join()
            pipe.close()

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        ours, theirs = context.Pipe()
        process = context.Process(target=_answer, args=(self._make, theirs), daemon=True)
        process.start()
        theirs.close()
        self._running = process, ours
        return self._running


def _answer(make: Callable[[], Hosted], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the parent ends this process.
    hosted = None
    with suppress(EOFError, BrokenPipeError):
        while True:
            method, arguments = pipe.recv()
            try:
                hosted = hosted or make()
                result = getattr(hosted, method)(*arguments)
            except Exception as error:
                pipe.send((None, _portable(error), hosted is None or hosted.is_broken()))
            else:
                pipe.send((result, None, False))


def _portable(error: Exception) -> Exception:
    """Return an error that can be pickled and sent to the parent process.

    A `GptjError` is returned unchanged. Any other becomes a `CallFailed` with its type and cause.
    """
    if isinstance(error, GptjError):
        return error
    cause = first_line(error)
    if type(error).__module__.startswith("triton"):
        # Triton's messages quote the kernel's source, and end with the cause.
        cause = str(error).strip().rpartition("\n")[2]
    return CallFailed(f"{type(error).__name__}: {cause}")
