"""Around every route: the key, the body limit, the deadline, hang-ups, errors and the log line."""

import asyncio
import hashlib
import hmac
import logging
import uuid
from contextlib import suppress
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.api.call import Call
from serve_app.api.errors import HttpError, Shape, as_http_error
from serve_app.api.replies import Json, sse
from serve_app.api.service import Service

logger = logging.getLogger("serve_app.api")

_OPEN_PATHS = ("/", "/health")
_HUNG_UP = 499
_SECONDS_TO_REPORT = 5


class Supervisor:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await _Exchange(self._service, scope, receive, send).run(self._app)
        else:
            await self._app(scope, receive, send)


class _Exchange:
    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        self._settings = service.settings
        self._scope, self._receive, self._send = scope, receive, send
        self._headers = Headers(scope=scope)
        self._path = "/" + scope["path"].removeprefix(scope.get("root_path", "")).strip("/")
        self._status: int | None = None
        self._complete = False
        given = quote(self._headers.get("x-request-id", "")[:128], safe="")
        shape: Shape = "error and detail" if self._path == "/generate" else "openai"
        self._call = scope["gptj.call"] = Call(service, given or uuid.uuid4().hex, shape)

    async def run(self, app: ASGIApp) -> None:
        try:
            async with self._call.cleanup:
                await self._serve(app)
        except ClientDisconnect:
            self._status = _HUNG_UP
        except asyncio.CancelledError:
            self._status = self._status if self._complete else _HUNG_UP
            raise
        except Exception as error:
            await self._report(error)
        finally:
            self._log()

    async def _serve(self, app: ASGIApp) -> None:
        self._check_key()
        seconds = self._settings.request_deadline
        watcher = None
        try:
            async with asyncio.timeout(seconds) as deadline:
                self._call.body = await self._read_body()
                watcher = asyncio.create_task(self._expire_on_hang_up(deadline))
                await app(self._scope, self._receive, self._forward)
        except TimeoutError:
            if not deadline.expired():
                raise
            if self._status == _HUNG_UP:
                raise ClientDisconnect from None
            message = f"the request passed this server's deadline of {seconds:g} seconds"
            raise HttpError(504, message, "deadline_exceeded") from None
        finally:
            if watcher:
                watcher.cancel()

    def _check_key(self) -> None:
        key = self._settings.api_key
        if key is None or self._path in _OPEN_PATHS:
            return
        scheme, _, token = self._headers.get("authorization", "").partition(" ")
        # Digests have one length, so the time taken does not tell the key's either.
        given, wanted = (hashlib.sha256(text.encode()).digest() for text in (token.strip(), key))
        if not hmac.compare_digest(given, wanted) or scheme.lower() != "bearer":
            message = "a valid API key is needed: send the header Authorization: Bearer KEY"
            raise HttpError(401, message, "invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    async def _read_body(self) -> bytes:
        limit = self._settings.max_body_bytes
        too_large = HttpError(413, f"body: is over the limit of {limit} bytes", param="body")
        declared = self._headers.get("content-length", "")
        if declared.isdecimal() and float(declared) > limit:
            raise too_large
        body = bytearray()
        async for piece in Request(self._scope, self._receive).stream():
            if len(body) + len(piece) > limit:
                raise too_large
            body += piece
        return bytes(body)

    async def _expire_on_hang_up(self, deadline: asyncio.Timeout) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if not self._complete and not deadline.expired():
            self._status = _HUNG_UP
            deadline.reschedule(0)

    async def _forward(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = self._status or message["status"]
            # Ray's proxy puts an id on each request that passes it, and on the reply too.
            if "x-request-id" not in self._headers:
                named = (b"x-request-id", self._call.id.encode())
                message["headers"] = [*message["headers"], named]
        elif not message.get("more_body"):
            self._complete = True
        await self._send(message)

    async def _report(self, error: Exception) -> None:
        call = self._call
        failure = as_http_error(error, call.field_names)
        if failure is None:
            logger.error("id=%s failed", call.id, exc_info=error)
            failure = HttpError(500, f"internal error; the server's log has it under id {call.id}")
        if self._complete or self._status == _HUNG_UP:
            return
        body = failure.body(call.error_shape)
        streaming, self._status = self._status is not None, failure.status
        with suppress(TimeoutError):  # The client may have stopped reading.
            async with asyncio.timeout(_SECONDS_TO_REPORT):
                if streaming:
                    await self._forward({"type": "http.response.body", "body": sse(body)})
                else:
                    reply = Json(body, failure.status, failure.headers)
                    await reply(self._scope, self._receive, self._forward)

    def _log(self) -> None:
        level = logging.DEBUG if self._path == "/health" else logging.INFO
        route = f"{self._scope['method']} {quote(self._path[:100], errors='replace')}"
        logger.log(
            level, "%s %s id=%s %s", route, self._status, self._call.id, self._call.summary()
        )
