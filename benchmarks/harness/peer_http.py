"""A minimal HTTP front for a peer that is a library and has no server. It needs only aiohttp."""

import asyncio
import json
from queue import Queue
from threading import Thread

from aiohttp import web


def serve(port: int) -> Queue:
    """Start serving in a thread.

    Return a queue of (request body, the future that `answer` takes).
    """
    queue = Queue()

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    async def complete(request: web.Request) -> web.Response:
        future = asyncio.get_running_loop().create_future()
        queue.put((await request.json(), future))
        chunk = {"choices": [{"token_ids": await future}]}
        return web.Response(text=f"data: {json.dumps(chunk)}\n\n")

    app = web.Application()
    app.add_routes([web.get("/health", health), web.post("/v1/completions", complete)])
    serving = {"host": "127.0.0.1", "port": port, "handle_signals": False}
    Thread(target=web.run_app, args=[app], kwargs=serving, daemon=True).start()
    return queue


def answer(future: asyncio.Future, tokens: list[int]) -> None:
    future.get_loop().call_soon_threadsafe(future.set_result, tokens)
