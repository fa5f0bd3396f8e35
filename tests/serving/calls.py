"""Plain HTTP calls to a running server."""

import json
import socket
import subprocess
from collections import defaultdict
from urllib.parse import urlsplit

import pytest
import requests

from benchmarks.harness.server import wait_for

TIMEOUT = 300


def post(server, prompt="Once upon a time", headers=None, **options):
    body = {"prompt": prompt, "ignore_eos": True, "return_token_ids": True} | options
    return requests.post(
        f"{server.url}/v1/completions",
        json=body,
        headers=headers,
        stream=options.get("stream", False),
        timeout=TIMEOUT,
    )


def complete(server, prompt="Once upon a time", **options):
    """Return the text and the token ids of each choice of a completion."""
    reply = post(server, prompt, **options)
    assert reply.status_code == 200, reply.text
    return [(choice["text"], choice["token_ids"]) for choice in reply.json()["choices"]]


class Stream:
    """A streamed completion. The constructor waits for the first event, so the request is
    running.
    """

    def __init__(self, server, prompt="Once upon a time", reply=None, **options):
        self.reply = post(server, prompt, stream=True, **options) if reply is None else reply
        assert self.reply.status_code == 200, self.reply.text
        self._lines = filter(None, self.reply.iter_lines(chunk_size=None))
        self._read = [next(self._lines)]

    def finish(self):
        """Read the rest of the stream, and return its choices in the form that `complete` does."""
        *pieces, last = [line.removeprefix(b"data: ") for line in [*self._read, *self._lines]]
        assert last == b"[DONE]", last
        texts, tokens = defaultdict(str), defaultdict(list)
        for choice in (choice for piece in pieces for choice in json.loads(piece)["choices"]):
            texts[choice["index"]] += choice["text"]
            tokens[choice["index"]] += choice["token_ids"]
        return [(texts[index], tokens[index]) for index in sorted(texts)]


def assert_keeps_running(server):
    with pytest.raises(subprocess.TimeoutExpired):
        server.process.wait(3)


def assert_a_stalled_reader_is_cut_off(server):
    # The echoed logprobs fill the kernel's buffers at once, and the tokens last half a minute.
    options = {"echo": True, "logprobs": 20, "n": 10, "max_tokens": 1400, "ignore_eos": True}
    body = json.dumps({"prompt": list(range(2000, 2600)), "stream": True} | options)
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", urlsplit(server.url).port))
        head = f"Host: localhost\r\nX-Request-ID: deaf\r\nContent-Length: {len(body)}"
        path = f"{urlsplit(server.url).path}/v1/completions"
        client.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        assert client.recv(12) == b"HTTP/1.1 200"
        wait_for(lambda: "499 id=deaf" in server.log(), "the request to be dropped")
    wait_for(lambda: "id='deaf' stopped reading" in server.log(), "the cause", timeout=30)
