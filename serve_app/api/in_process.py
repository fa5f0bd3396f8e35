"""Runs a request through the HTTP application with no HTTP server."""

import asyncio

from starlette.types import ASGIApp, Message, Scope, Send


async def call_in_process(app: ASGIApp, scope: Scope, body: bytes, send: Send) -> None:
    """Give `app` a request's whole body. The caller never hangs up, but may cancel this call."""
    inbox: asyncio.Queue[Message] = asyncio.Queue()
    inbox.put_nowait({"type": "http.request", "body": body})
    await app(scope, inbox.get, send)
