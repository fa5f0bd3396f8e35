"""The HTTP application on a real uvicorn on loopback, over a real engine but with no Ray."""

import json
import socket
import threading
import time
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

import requests
import uvicorn

from serve_app.api.activity import FleetStatus, RecentCalls, ReplicaStatus
from serve_app.api.application import create_app
from serve_app.api.watching import Watchlist
from serve_app.engine.thread import EngineThread
from serve_app.settings.api import ApiSettings

PATIENCE = 120
POISON = 50399
ADDED_TOKEN = "<|narrator|>"
# Options for a generation that runs far longer than any test waits.
ENDLESS = {"max_tokens": 30000, "attention_window": 32, "ignore_eos": True}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


class LocalEngineClient:
    def __init__(self, engine):
        self.engine = engine
        self.thread = EngineThread(lambda: engine)
        self.run = self.thread.run
        self.watchlist = Watchlist()

    async def look(self, handle, abort):
        return self.watchlist.look(handle, abort)

    async def metrics(self):
        return b"gptj_running 0\n"

    async def status(self):
        replica = ReplicaStatus("only", self.engine.describe_path(), self.thread.stats)
        return FleetStatus(self.engine.info, [replica], [RecentCalls().window()], 0)

    def most_prompts(self):
        return 512

    async def info(self):
        return self.engine.info

    async def ready(self):
        return True

    def stats(self):
        while True:
            with suppress(RuntimeError):  # The engine's thread changed its requests meanwhile.
                return self.engine.stats()

    def wait_until_idle(self):
        def idle():
            stats = self.stats()
            return (stats.waiting, stats.running, stats.kv_blocks_used) == (0, 0, 0)

        wait_until(idle)


class Troubled:
    """An engine client whose next calls each yield `after` batches and then raise one of
    `errors`.
    """

    def __init__(self, engine_client, errors, after=0):
        self._backend, self._after = engine_client, after
        self.errors, self.info = list(errors), engine_client.info
        self.watchlist = engine_client.watchlist

    async def ready(self):
        return not self.errors

    async def run(self, requests):
        error = self.errors.pop(0) if self.errors else None
        given = 0
        async with aclosing(self._backend.run(requests)) as batches:
            async for batch in batches:
                if error and given == self._after:
                    raise error
                given += 1
                yield batch


@dataclass
class Api:
    url: str
    engine_client: object = None

    def get(self, path, **more):
        return requests.get(self.url + path, timeout=PATIENCE, allow_redirects=False, **more)

    def post(self, path, body=None, **more):
        """Post a JSON body with no Content-Type for JSON, as curl does."""
        more = {"data": json.dumps(body), **more}
        return requests.post(self.url + path, timeout=PATIENCE, allow_redirects=False, **more)

    def ask(self, path, **body):
        reply = self.post(path, body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def choice(self, prompt, **options):
        (choice,) = self.ask("/v1/completions", prompt=prompt, **options)["choices"]
        return choice

    def events(self, path="/v1/completions", **body):
        reply = self.post(path, {**body, "stream": True})
        assert reply.status_code == 200, reply.text
        assert reply.headers["content-type"].startswith("text/event-stream")
        *events, done = event_data(reply)
        assert done == "[DONE]"
        return [json.loads(event) for event in events]

    @contextmanager
    def raw(self, path, body):
        """Send a request on its own socket and yield the socket. Leaving the block disconnects."""
        address, data = urlsplit(self.url), json.dumps(body)
        with socket.create_connection((address.hostname, address.port), PATIENCE) as connection:
            headers = f"Host: {address.netloc}\r\nContent-Length: {len(data)}"
            connection.sendall(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{data}".encode())
            yield connection


def event_data(reply):
    lines = [line for line in reply.content.decode().splitlines() if line]
    assert all(line.startswith("data: ") for line in lines)
    return [line.removeprefix("data: ") for line in lines]


@contextmanager
def serving(engine_client, **settings):
    app = create_app(engine_client, ApiSettings(**settings).listening(on_loopback_alone=True))
    config = uvicorn.Config(
        app, "127.0.0.1", 0, loop="asyncio", log_config=None, timeout_graceful_shutdown=5
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started)
        port = server.servers[0].sockets[0].getsockname()[1]
        yield Api(f"http://127.0.0.1:{port}", engine_client)
    finally:
        server.should_exit = True
        thread.join()
