"""The socket between a handle's client and an ingress, on loopback and with no Ray."""

import asyncio
import random
from contextlib import asynccontextmanager

import pytest

from serve_app.client.handle_socket import HandleSocket
from serve_app.protocol.calls.handle_wire import FramedStream, HandleRequest
from serve_app.serving.handle_socket import HandleListener


class Echo:
    """An ASGI application that sends a request's body back, and ends once `may_end` is set."""

    def __init__(self):
        self.may_end = asyncio.Event()
        self.paths = []
        self.cancelled = asyncio.Queue()

    async def __call__(self, scope, receive, send):
        self.paths.append(scope["path"])
        body = (await receive())["body"]
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": body, "more_body": True})
        try:
            await self.may_end.wait()
        except asyncio.CancelledError:
            self.cancelled.put_nowait(scope["path"])
            raise
        await send({"type": "http.response.body", "body": b"end"})


@asynccontextmanager
async def connected():
    """Yield an application, its listener, a client's socket, and a queue of what that receives."""
    app, received = Echo(), asyncio.Queue()
    listener = HandleListener(app, "127.0.0.1")
    async with asyncio.timeout(60):
        socket = await HandleSocket.connect(await listener.address())
        reading = asyncio.create_task(socket.receive(received.put_nowait, received.put_nowait))
        yield app, listener, socket, received
        app.may_end.set()
        await listener.close()
        await reading


def test_a_retiring_ingress_sends_all_of_its_replies_and_hands_new_requests_back():
    async def main():
        large = random.randbytes(20_000_000)  # This is more than the kernel buffers.
        async with connected() as (app, listener, socket, received):
            socket.send(HandleRequest("old", "POST", "/old", large))
            assert (await received.get()).body == large
            closing = asyncio.create_task(listener.close())
            socket.send(HandleRequest("new", "POST", "/new"))
            assert await received.get() == ["new"]
            assert not (socket.takes_requests or closing.done() or await listener.address())
            app.may_end.set()
            assert await received.get() == ("old", 200, None, True, b"end")
            await closing
        assert app.paths == ["/old"]

    asyncio.run(main())


def test_a_client_that_disconnects_has_only_its_own_requests_aborted():
    async def main():
        async with connected() as (app, _, socket, received):
            socket.send(HandleRequest("stays", "POST", "/stays"))
            await received.get()
            reader, writer = await asyncio.open_connection(*socket.address[:2])
            writer.write(socket.address.client_secret)
            await reader.readexactly(len(socket.address.ingress_secret))
            stream = FramedStream(reader, writer)
            stream.write(HandleRequest("leaves", "POST", "/leaves"))
            await stream.read()
            writer.transport.abort()
            assert await app.cancelled.get() == "/leaves"
        assert app.cancelled.empty()

    asyncio.run(main())


@pytest.mark.parametrize("secret", ["client_secret", "ingress_secret"])
def test_each_end_needs_the_others_secret(secret):
    async def main():
        async with connected() as (_, _, socket, _):
            with pytest.raises((EOFError, ConnectionError)):
                await HandleSocket.connect(socket.address._replace(**{secret: bytes(32)}))

    asyncio.run(main())


def test_no_socket_is_offered_where_rays_calls_are_encrypted(monkeypatch):
    monkeypatch.setenv("RAY_USE_TLS", "1")
    assert asyncio.run(HandleListener(Echo(), "127.0.0.1").address()) is None
