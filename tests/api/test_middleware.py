import asyncio
import json
import logging
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import requests

from serve_app.errors import OverloadedError, SettingsError, UnavailableError
from serve_app.protocol.tokenizer import Tokenizer
from serve_app.settings.api import ApiSettings
from tests.support.http import ENDLESS, PATIENCE, Troubled, event_data, serving, wait_until

KEY = "sesame-4711"
BEARER = {"Authorization": f"Bearer {KEY}"}
ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def guarded(api):
    with serving(
        api.engine_client, api_key=KEY, cors_origins=(ORIGIN,), max_body_bytes=2000
    ) as server:
        yield server


@pytest.fixture
def log_lines(caplog):
    caplog.set_level(logging.INFO, "serve_app.api")
    return lambda word: [r.getMessage() for r in caplog.records if word in r.getMessage()]


def test_every_route_but_the_page_and_health_needs_the_key(guarded):
    paths = guarded.get("/openapi.json", headers=BEARER).json()["paths"]
    for path in {*paths, "/generate/", "/docs", "/openapi.json", "/health/../x"} - {"/health"}:
        for reply in [guarded.post(path, {})] + [guarded.get(path)] * (path != "/"):
            assert (reply.status_code, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert guarded.get("/").ok
    assert guarded.get("/health").json() == {"status": "ok"}


@pytest.mark.parametrize(
    ("header", "status"),
    [
        (f"Bearer {KEY}", 200),
        (f"bearer  {KEY}", 200),
        (KEY, 401),
        (f"Basic {KEY}", 401),
        (f"Bearer {KEY}0", 401),
        ("Bearer", 401),
        ("Bearer é", 401),
    ],
)
def test_only_the_right_bearer_token_passes(guarded, log_lines, header, status):
    reply = guarded.get("/v1/models", headers={"Authorization": header})
    assert reply.status_code == status
    wait_until(lambda: log_lines(reply.headers["X-Request-ID"]))
    assert KEY not in reply.text
    assert not log_lines(KEY)


@pytest.mark.parametrize(
    "bad", [{"api_key": ""}, {"api_key": "two words"}, {"cors_origins": (ORIGIN + "/",)}]
)
def test_settings_that_could_never_match_are_refused(bad):
    with pytest.raises(SettingsError, match=next(iter(bad))):
        ApiSettings(**bad)


def test_cors_is_off_unless_configured(api, guarded):
    def allowed(server, origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        asking["Access-Control-Request-Headers"] = "authorization"
        reply = requests.options(server.url + "/generate", headers=asking, timeout=PATIENCE)
        return reply.ok and reply.headers.get("Access-Control-Allow-Origin") == origin

    assert allowed(guarded, ORIGIN)
    assert not allowed(guarded, "https://other.example")
    assert not allowed(api, ORIGIN)
    refusal = guarded.get("/v1/models", headers={"Origin": ORIGIN})
    assert (refusal.status_code, refusal.headers["Access-Control-Allow-Origin"]) == (401, ORIGIN)


def test_a_body_may_reach_the_limit(guarded):
    data = b'{"max_tokens": 0}'.ljust(2000)
    assert guarded.post("/v1/completions", data=data, headers=BEARER).ok
    reply = guarded.post("/v1/completions", data=data + b" ", headers=BEARER)
    assert reply.status_code == 413
    assert "2000 bytes" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    "rest",
    [
        "Content-Length: 1000000000\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\n" + "1\r\nx\r\n" * 2001,
    ],
    ids=["declared", "chunked"],
)
def test_a_large_body_is_refused_before_it_has_all_come(guarded, rest):
    with socket.create_connection(
        ("127.0.0.1", urlsplit(guarded.url).port), PATIENCE
    ) as connection:
        head = f"POST /generate HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\n"
        connection.sendall((head + rest).encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_huge_prompts_hold_up_no_other_request(api, monkeypatch):
    reading, others_done, encode = threading.Event(), threading.Event(), Tokenizer.encode

    def slow_encode(tokenizer, text):
        if len(text) > 1000:
            reading.set()
            assert others_done.wait(PATIENCE)
        return encode(tokenizer, text)

    monkeypatch.setattr(Tokenizer, "encode", slow_encode)
    with ThreadPoolExecutor(8) as pool:
        body = {"prompt": "word " * 14000}
        huge = [pool.submit(api.post, "/v1/completions", body) for _ in range(8)]
        assert reading.wait(PATIENCE)
        assert api.events(prompt="a", max_tokens=5)[-1]["choices"][0]["finish_reason"]
        others_done.set()
    assert [reply.result().status_code for reply in huge] == [400] * 8


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("error", "status"), [(OverloadedError("full"), 429), (UnavailableError("none left"), 503)]
)
def test_a_refusal_by_the_backend_comes_before_any_200(api, error, status, stream):
    with serving(Troubled(api.engine_client, [error] * 2)) as server:
        openai = server.post("/v1/completions", {"stream": stream})
        plain = server.post("/generate", {"text": "a", "stream": stream})
    assert (openai.status_code, plain.status_code) == (status, status)
    assert int(openai.headers["Retry-After"]) >= 1
    assert openai.json()["error"]["message"] == plain.json()["error"] == str(error)


def test_health_is_503_when_nothing_can_be_served(api):
    with serving(Troubled(api.engine_client, [UnavailableError()])) as server:
        reply = server.get("/health")
    assert (reply.status_code, reply.json()) == (503, {"status": "unavailable"})


def test_a_failure_mid_stream_is_an_error_event_with_no_done(api):
    with serving(Troubled(api.engine_client, [UnavailableError("gone")], after=2)) as server:
        reply = server.post("/v1/completions", {**ENDLESS, "stream": True})
    *pieces, last = map(json.loads, event_data(reply))
    assert pieces[0]["choices"]
    assert last["error"]["message"] == "gone"
    api.engine_client.wait_until_idle()


def test_a_bug_is_a_500_that_points_to_the_log(api, log_lines):
    with serving(Troubled(api.engine_client, [KeyError("private")])) as server:
        reply = server.post("/v1/completions", {})
    assert reply.status_code == 500
    assert "private" not in reply.text
    assert reply.headers["X-Request-ID"] in reply.text
    assert log_lines(f"id={reply.headers['X-Request-ID']} failed")


def test_a_deadline_does_not_restart_the_loading_of_the_model(api):
    loaded, questions = threading.Event(), []

    async def info():
        questions.append(1)
        await asyncio.to_thread(loaded.wait, PATIENCE)
        return await api.engine_client.info()

    with serving(SimpleNamespace(info=info), request_deadline=0.05) as server:
        assert [server.get("/v1/models").status_code for _ in range(2)] == [504, 504]
        loaded.set()
        wait_until(lambda: server.get("/v1/models").ok)
    assert len(questions) == 1


def test_the_deadline_ends_a_request_and_frees_it(api):
    with serving(api.engine_client, request_deadline=0.5) as server:
        wait_until(lambda: server.get("/v1/models").ok)
        whole = server.post("/v1/completions", ENDLESS)
        stream = server.post("/v1/completions", {**ENDLESS, "stream": True})
    assert (whole.status_code, whole.json()["error"]["code"]) == (504, "deadline_exceeded")
    assert "deadline_exceeded" in (event_data(stream)[-1] if stream.ok else stream.text)
    api.engine_client.wait_until_idle()


def test_one_log_line_shares_the_id_and_has_no_text(api, log_lines):
    reply = api.post("/v1/completions", {"prompt": "private words", "max_tokens": 3, "seed": 0})
    request_id = reply.headers["X-Request-ID"]
    assert reply.json()["id"] == f"cmpl-{request_id}"
    wait_until(lambda: log_lines(request_id))
    (line,) = log_lines(request_id)
    assert line.startswith("POST /v1/completions 200 ")
    assert all(
        word in line for word in ("prompt_tokens=2", "new_tokens=3", "first_token_ms=", "total_ms=")
    )
    assert not log_lines("private")


def test_a_hang_up_is_logged_as_499(api, log_lines):
    with api.raw("/v1/completions", ENDLESS):
        wait_until(lambda: api.engine_client.stats().running)
    wait_until(lambda: log_lines("POST /v1/completions 499"))
    api.engine_client.wait_until_idle()


def test_what_a_client_sends_cannot_forge_a_log_line(api, log_lines):
    api.get("/a%0Aforged", headers={"X-Request-ID": "forged new_tokens=9"})
    wait_until(lambda: log_lines("forged"))
    assert log_lines("forged")[0].startswith("GET /a%0Aforged 404 id=forged%20new_tokens%3D9 ")


def test_calls_may_share_an_id(api):
    def send(_):
        body = {"max_tokens": 20, "seed": 1}
        return api.post("/v1/completions", body, headers={"X-Request-ID": "same"}).json()

    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(send, range(4)))
    assert [(r["id"], r["usage"]["completion_tokens"]) for r in replies] == [("cmpl-same", 20)] * 4


def test_an_unstreamed_requests_first_token_is_not_its_last(api, log_lines):
    body = {"max_tokens": 300, "ignore_eos": True}
    request_id = api.post("/v1/completions", body).headers["X-Request-ID"]
    wait_until(lambda: log_lines(request_id))
    first, total = map(int, re.findall(r"_ms=(\d+)", log_lines(request_id)[0]))
    assert first < total


def test_a_clients_own_id_comes_back(api):
    assert (
        api.get("/health", headers={"X-Request-ID": "mine 1"}).headers["X-Request-ID"] == "mine 1"
    )
