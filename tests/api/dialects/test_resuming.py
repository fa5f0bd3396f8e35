"""`Client` through a relay that cuts its connections, against an unbroken stream."""

import socket
import socketserver
import threading
from collections import defaultdict
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from serve_app import Client
from serve_app.errors import UnavailableError
from tests.support.http import serving
from tests.support.interface_suite import HELLO, LAMP


@contextmanager
def cutting(url, events, later_url=None):
    """Relay to `url`, and cut each connection in the middle of the event after `events` events.

    Every connection but the first goes to `later_url`, if there is one.
    """
    connections = []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            connections.append(later_url if later_url and connections else url)
            with socket.create_connection(("127.0.0.1", urlsplit(connections[-1]).port)) as server:
                threading.Thread(target=self.send_up, args=(server,), daemon=True).start()
                seen = 0
                for line in server.makefile("rb"):
                    if (seen := seen + line.startswith(b"data: ")) > events:
                        self.request.sendall(line[:20])
                        break
                    self.request.sendall(line)
                with suppress(OSError):
                    server.shutdown(socket.SHUT_RDWR)

        def send_up(self, server):
            with suppress(OSError):
                while data := self.request.recv(65536):
                    server.sendall(data)
                server.shutdown(socket.SHUT_RDWR)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        with Client(f"http://127.0.0.1:{relay.server_address[1]}") as client:
            yield client, connections
        relay.shutdown()


def joined(pieces):
    choices = defaultdict(lambda: defaultdict(list))
    for piece in pieces:
        own = choices[piece.prompt_index, piece.index]
        own["text"] += piece.text
        own["token_ids"] += piece.token_ids
        own["ends"] += filter(None, [piece.finish_reason])
        own["scored"] += [score.token for score in piece.logprobs or ()]
        own["arguments"] += "".join(call.arguments for call in piece.tool_calls)
    return choices


@pytest.fixture(autouse=True)
def a_step_a_piece(trained_api, monkeypatch):
    """A server that falls behind joins pieces in one chunk, and a cut would lose them all."""
    run = trained_api.engine_client.run

    async def one_by_one(requests):
        async with aclosing(run(requests)) as batches:
            async for batch in batches:
                for piece in [[event] for event in batch] or [[]]:
                    yield piece

    monkeypatch.setattr(trained_api.engine_client, "run", one_by_one)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prompts", "options"),
    [
        ("日本語の文章は", {"logprobs": 1}),
        (["One", "Two"], {"n": 2, "stop": [" the x", "."], "repetition_penalty": 1.3}),
        ([[5, 6]], {"structured_outputs": {"regex": "([a-c]é ){12}"}}),
    ],
)
def test_no_gap_and_no_repeat(trained_api, prompts, options):
    options = options | {"seed": 3, "max_tokens": 30}
    expected = joined(Client(trained_api.url).stream(prompts, **options))
    with cutting(trained_api.url, 5) as (client, connections):
        assert joined(client.stream(prompts, **options)) == expected
    assert len(connections) > 2


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"tools": [LAMP], "tool_choice": "required"}])
def test_a_chat_has_no_gap_and_no_repeat(trained_api, options):
    options = options | {"seed": 3, "max_tokens": 12}
    expected = joined(Client(trained_api.url).stream_chat(HELLO, **options))
    with cutting(trained_api.url, 1) as (client, connections):
        assert joined(client.stream_chat(HELLO, **options)) == expected
    assert len(connections) > 2


@pytest.mark.slow
@pytest.mark.parametrize("received", [1, 2, 5])
def test_a_resumed_completion_keeps_its_echo_and_its_offsets(trained_api, received):
    body = {"prompt": "日本語の文章は", "echo": True, "logprobs": 1, "seed": 3, "max_tokens": 30}

    def text_and_offsets(events):
        choices = [event["choices"][0] for event in events]
        return "".join(choice["text"] for choice in choices), *(
            [item for choice in choices for item in choice["logprobs"][name]]
            for name in ("tokens", "text_offset")
        )

    whole = trained_api.events(**body, return_token_ids=True)
    tokens = [token for event in whole[:received] for token in event["choices"][0]["token_ids"]]
    resume = {"system_fingerprint": whole[0]["system_fingerprint"], "token_ids": [tokens]}
    rest = trained_api.events(**body, resume=resume)
    assert text_and_offsets(whole[:received] + rest) == text_and_offsets(whole)


def test_it_gives_up_when_nothing_gets_through(trained_api):
    with cutting(trained_api.url, 0) as (client, connections), pytest.raises(UnavailableError):
        list(client.stream("a"))
    assert len(connections) == 4


@pytest.mark.slow
def test_a_stream_is_not_finished_by_another_model(trained_api):
    async def info():
        return replace(await trained_api.engine_client.info(), fingerprint="updated")

    with (
        serving(SimpleNamespace(info=info)) as updated,
        cutting(trained_api.url, 1, updated.url) as (client, _),
        pytest.raises(UnavailableError, match="the model has changed"),
    ):
        list(client.stream("a", max_tokens=50, ignore_eos=True))


@pytest.mark.parametrize(
    ("token_ids", "changes", "words"),
    [
        ([[1]], {"stream": False}, "only for streams"),
        ([[1], [2]], {}, "needs 1 lists"),
        ([[10**6]], {}, "from 0 to"),
        ([[0, 5]], {}, "beyond the end"),
        ([[5] * 4], {}, "already ended"),
        ([["a"]], {}, "a list for each choice"),
        ([[5]], {"structured_outputs": {"regex": "a+"}}, "do not follow the grammar"),
    ],
)
def test_tokens_that_no_stream_gave_are_refused(trained_api, token_ids, changes, words):
    known = trained_api.ask("/v1/completions", max_tokens=1)["system_fingerprint"]
    resume = {"system_fingerprint": known, "token_ids": token_ids}
    body = {"max_tokens": 4, "stream": True, "resume": resume} | changes
    assert words in trained_api.post("/v1/completions", body).text
