"""Plain HTTP calls to a running server."""

import json
from collections import defaultdict

import requests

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
    """The text and tokens of each choice."""
    reply = post(server, prompt, **options)
    assert reply.status_code == 200, reply.text
    return [(choice["text"], choice["token_ids"]) for choice in reply.json()["choices"]]


class Stream:
    """Made once its first piece has arrived, so that its request is running."""

    def __init__(self, server, prompt="Once upon a time", reply=None, **options):
        self.reply = post(server, prompt, stream=True, **options) if reply is None else reply
        assert self.reply.status_code == 200, self.reply.text
        self._lines = filter(None, self.reply.iter_lines(chunk_size=None))
        self._read = [next(self._lines)]

    def finish(self):
        """As `complete` would have answered."""
        *pieces, last = [line.removeprefix(b"data: ") for line in [*self._read, *self._lines]]
        assert last == b"[DONE]", last
        texts, tokens = defaultdict(str), defaultdict(list)
        for choice in (choice for piece in pieces for choice in json.loads(piece)["choices"]):
            texts[choice["index"]] += choice["text"]
            tokens[choice["index"]] += choice["token_ids"]
        return [(texts[index], tokens[index]) for index in sorted(texts)]
