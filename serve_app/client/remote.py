"""Runs a call on a server: in parts that fit its limits, and again where a part fails."""

import asyncio
import json
import os
import random
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Any

from serve_app import errors
from serve_app.client import background
from serve_app.client.connection import Connection, Reply
from serve_app.client.over_handle import HandleConnection
from serve_app.client.over_http import HttpConnection
from serve_app.client.unanswered import Unanswered
from serve_app.protocol.calls.types import Answer, ModelCall
from serve_app.protocol.calls.wire import CALLS_PATH, TOO_LARGE
from serve_app.protocol.event_stream import EventParser
from serve_app.settings.api import ApiSettings, check_url

_RETRIED_STATUSES = (429, 502, 503)
_ERRORS_BY_CODE = {
    "overloaded": errors.OverloadedError,
    "unavailable": errors.UnavailableError,
    "deadline_exceeded": errors.UnavailableError,
    "generation_failed": errors.GenerationError,
}
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 120
_unclosed: set[Connection] = set()
"""Keeps a dropped client's connection from being collected before `_owning` has closed it."""


class _FailedRequestError(Exception):
    """One request has failed. `error` is for the caller, if the request is not sent again."""

    def __init__(self, error: errors.GptjError, status: int, retry_after: str | None = None):
        self.error = error
        self.status = status
        self.retry_after = retry_after


class RemoteTransport:
    """The `Transport` of `Client` and `AsyncClient`."""

    def __init__(self, server: Any, api_key: str | None, timeout: float, retries: int) -> None:
        if not timeout > 0:
            raise errors.SettingsError(f"timeout: must be more than 0, not {timeout}")
        self._connect: Callable[[], Connection]
        if isinstance(server, str):
            check_url(server)
            url = server.rstrip("/").removesuffix("/v1")
            key = ApiSettings(api_key=api_key or os.environ.get("GPTJ_API_KEY") or None).api_key
            self._connect = partial(HttpConnection, url, key, timeout)
            self._name = url.rpartition("@")[2]
        elif hasattr(server, "deployment_name"):
            self._connect = partial(HandleConnection, server, timeout)
            self._name = f"the deployment {server.deployment_name}"
        else:
            kind = type(server).__name__
            raise errors.SettingsError(f"url: must be a URL or a Serve handle, not {kind}")
        self._timeout = timeout
        self._retries = retries
        self._open: dict[asyncio.AbstractEventLoop, tuple[Connection, AsyncGenerator[Any, None]]]
        self._open = {}
        """Maps each event loop that has made a call to its connection, and to `_owning` that."""

    def __getstate__(self) -> dict[str, Any]:
        """Leave the connections out, so that a client can be passed to another process."""
        return vars(self) | {"_open": {}}

    async def run(self, call: ModelCall) -> AsyncGenerator[list[Answer], None]:
        unanswered = Unanswered(call)
        failures = 0
        while unanswered:
            try:
                async with aclosing(self._run_part(unanswered)) as batches:
                    async for answers in batches:
                        failures = 0 if answers else failures
                        yield answers
            except _FailedRequestError as failure:
                if failure.status == TOO_LARGE and unanswered.halve():
                    continue
                failures += 1
                if failure.status not in _RETRIED_STATUSES or failures > self._retries:
                    raise _final_error(failure.error) from None
                await asyncio.sleep(_pause(failures, failure.retry_after))

    def run_blocking(self, call: ModelCall) -> Generator[list[Answer], None, None]:
        return background.iterate(self.run(call))

    async def fetch(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Return a route's JSON reply to a GET, or to a POST if there is a `body`."""
        method, data = ("GET", b"") if body is None else ("POST", json.dumps(body).encode())
        try:
            async with self._request(method, path, data) as reply:
                return dict(json.loads(await _whole_body(reply)))
        except _FailedRequestError as failure:
            raise failure.error from None

    def close(self) -> None:
        if self._open:
            background.wait_for(self.aclose())

    async def aclose(self) -> None:
        if entry := self._open.pop(asyncio.get_running_loop(), None):
            await entry[1].aclose()

    async def _run_part(self, unanswered: Unanswered) -> AsyncGenerator[list[Answer], None]:
        """Send the next part of a call, and yield an empty list and then the part's answers."""
        async with self._request("POST", CALLS_PATH, unanswered.next_part()) as reply:
            yield []
            parser = EventParser()
            async for chunk in reply.chunks:
                for event in parser.feed(chunk):
                    if "error" in event:
                        status = 503 if event["error"]["code"] == "unavailable" else 500
                        raise _FailedRequestError(_error_of(event["error"]), status)
                    yield unanswered.take(event)
            if not unanswered.is_part_answered:
                raise ConnectionError("the stream ended before the reply did")

    @asynccontextmanager
    async def _request(self, method: str, path: str, body: bytes) -> AsyncIterator[Reply]:
        """Enter with a successful reply, and raise every failure as a _FailedRequestError."""
        try:
            async with (await self._connection()).request(method, path, body) as reply:
                if reply.status != 200:
                    error = _refusal(reply.status, await _whole_body(reply))
                    raise _FailedRequestError(error, reply.status, reply.retry_after)
                yield reply
        except TimeoutError:
            problem = f"{self._name} timed out, after {self._timeout:g} s of silence"
            raise _FailedRequestError(errors.UnavailableError(problem), 504) from None
        except (ConnectionError, json.JSONDecodeError) as cause:
            problem = f"no usable answer from {self._name}: {cause}"
            raise _FailedRequestError(errors.UnavailableError(problem), 503) from None

    async def _connection(self) -> Connection:
        loop = asyncio.get_running_loop()
        if loop not in self._open:
            for ended in [other for other in list(self._open) if other.is_closed()]:
                self._open.pop(ended, None)
            owner = _owning(self._connect())
            self._open[loop] = await anext(owner), owner
        return self._open[loop][0]


async def _owning(connection: Connection) -> AsyncGenerator[Connection, None]:
    """Yield a connection, and close it when this generator is closed.

    asyncio closes an async generator when it is dropped or its loop ends, so a client that its user
    never closes leaks nothing.
    """
    _unclosed.add(connection)
    try:
        yield connection
    finally:
        _unclosed.discard(connection)
        await connection.close()


async def _whole_body(reply: Reply) -> bytes:
    return b"".join([chunk async for chunk in reply.chunks])


def _pause(failures: int, retry_after: str | None) -> float:
    """Return the seconds to wait: what the server asked for, or else none and then ever more."""
    if retry_after and retry_after.isdecimal():
        return min(int(retry_after), _LONGEST_PAUSE_SECONDS)
    pause = min(_FIRST_PAUSE_SECONDS * 2.0 ** min(failures - 1, 16), _LONGEST_PAUSE_SECONDS)
    return pause * random.uniform(1, 1.25) if failures > 1 else 0


def _refusal(status: int, body: bytes) -> errors.GptjError:
    """Return the exception for a reply that is not a 200."""
    with suppress(ValueError, LookupError, TypeError):
        error = json.loads(body)["error"]
        if status == 404 and CALLS_PATH in error["message"]:
            return errors.GptjError(
                f"the server has no {CALLS_PATH}: check the URL, or upgrade it to this release"
            )
        return _error_of(error)
    # The body is not our error object, so a proxy in front of the server answered.
    kind = errors.UnavailableError if status >= 500 else errors.GptjError
    kind = errors.OverloadedError if status == 429 else kind
    return kind(f"the server answered {status}: {body.decode(errors='replace')!r:.200}")


def _error_of(error: dict[str, Any]) -> errors.GptjError:
    """Return the exception that matches one of the server's error objects."""
    if field := error["param"]:
        return errors.RequestError(field, error["message"].removeprefix(f"{field}: "))
    return _ERRORS_BY_CODE.get(error["code"], errors.GptjError)(error["message"])


def _final_error(error: errors.GptjError) -> errors.GptjError:
    """Return the error to raise. A refusal to resume a stream is no fault of the caller's."""
    if isinstance(error, errors.RequestError) and error.field == "resume":
        cause = error.problem.partition(";")[0]
        return errors.UnavailableError(f"the stream broke, and {cause}")
    return error
