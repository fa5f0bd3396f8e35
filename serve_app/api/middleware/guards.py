"""The reasons to end a call early: no key, no time, too large a body, or no one listening."""

import asyncio
import hashlib
import hmac
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from serve_app.api.call import Call
from serve_app.api.errors import HttpError
from serve_app.api.middleware import HttpMiddleware


@dataclass
class RequireKey(HttpMiddleware):
    app: ASGIApp
    key: str = field(repr=False)

    async def around(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        # Digests have one length, so the time taken does not tell the key's either.
        given, wanted = (hashlib.sha256(key.encode()).digest() for key in (token.strip(), self.key))
        valid = hmac.compare_digest(given, wanted) and scheme.lower() == "bearer"
        if not valid and Call.of(scope).dialect.needs_key:
            message = "a valid API key is needed: send the header Authorization: Bearer KEY"
            raise HttpError(401, message, "invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        await self.app(scope, receive, send)


@dataclass
class Deadline(HttpMiddleware):
    app: ASGIApp
    seconds: float

    async def around(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with asyncio.timeout(self.seconds) as deadline:
                await self.app(scope, receive, send)
        except TimeoutError:
            if not deadline.expired():
                raise
            message = f"the request passed this server's deadline of {self.seconds:g} seconds"
            raise HttpError(504, message, "deadline_exceeded") from None


@dataclass
class ReadBody(HttpMiddleware):
    app: ASGIApp
    limit: int

    async def around(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, body = Request(scope, receive), bytearray()
        declared = request.headers.get("content-length", "")
        self._check(float(declared) if declared.isdecimal() else 0)
        async for piece in request.stream():
            self._check(len(body) + len(piece))
            body += piece
        Call.of(scope).body = bytes(body)
        await self.app(scope, receive, send)

    def _check(self, size: float) -> None:
        if size > self.limit:
            raise HttpError(413, f"body: is over the limit of {self.limit} bytes", param="body")


@dataclass
class EndOnHangUp(HttpMiddleware):
    app: ASGIApp

    async def around(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            if not Call.of(scope).complete:
                interruption.reschedule(0)

        watcher = asyncio.create_task(watch())
        try:
            async with asyncio.timeout(None) as interruption:
                await self.app(scope, receive, send)
        except TimeoutError:
            if interruption.expired():
                raise ClientDisconnect from None
            raise
        finally:
            watcher.cancel()
