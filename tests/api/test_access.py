"""Whom a server with no key answers. Other machines are played by ASGI scopes."""

import asyncio
import json

import pytest
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from serve_app.api.application import create_app
from serve_app.errors import SettingsError
from serve_app.settings.api import ApiSettings
from tests.support.http import serving

HERE, OUR_ADDRESS, STRANGER = "127.0.0.1", "192.0.2.1", "192.0.2.7"
OPEN = {"allow_anonymous": True}
PROXIED = {"allowed_hosts": "gptj.example"}


def ask(app, path="/metrics", client=HERE, server=HERE, **headers):
    """The status, and the body."""
    headers = {"host": "127.0.0.1:8000"} | headers
    scope = {
        "type": "http",
        "method": "GET",
        "path": path,
        "client": (client, 50000),
        "server": (server, 8000),
        "headers": [
            (k.replace("_", "-").encode(), v.encode("latin-1")) for k, v in headers.items()
        ],
    }
    inbox, outbox = asyncio.Queue(), asyncio.Queue()
    inbox.put_nowait({"type": "http.request"})
    asyncio.run(app(scope, inbox.get, outbox.put))
    return outbox.get_nowait()["status"], outbox.get_nowait()["body"].decode()


@pytest.fixture
def refusal(api):
    """The error's code, or None if the request is answered."""

    def find(settings, **request):
        status, body = ask(create_app(api.engine_client, ApiSettings(**settings)), **request)
        assert status in (200, 403), body
        return json.loads(body)["error"]["code"] if status == 403 else None

    return find


def test_another_machine_gets_nothing_but_health_and_is_told_both_ways_on(api):
    app = create_app(api.engine_client, ApiSettings())
    remote = {"client": STRANGER, "server": OUR_ADDRESS}
    paths = {*api.get("/openapi.json").json()["paths"], "/", "/docs", "/health/../x"} - {"/health"}
    for path in paths:
        status, body = ask(app, path, **remote)
        assert status == 403 and "GPTJ_API_KEY" in body and "allow_anonymous=true" in body, path
    assert ask(app, "/health", host=f"{OUR_ADDRESS}:8000", **remote)[0] == 200


@pytest.mark.parametrize(
    "remote",
    [
        {"client": STRANGER, "x_forwarded_for": HERE},
        {"client": f"::ffff:{STRANGER}"},
        {"x_forwarded_for": STRANGER},
        {"x_forwarded_for": f"{HERE}, {STRANGER}"},
        {"x_forwarded_for": f"{STRANGER}, {HERE}"},
        {"x_forwarded_for": "unknown"},
        {"x_forwarded_for": "[::1"},
        {"x_real_ip": STRANGER},
        {"forwarded": f'for={HERE};proto=https, For="[2001:db8::7]:4711"'},
    ],
    ids=str,
)
def test_a_remote_caller_needs_the_server_to_be_open_also_through_a_proxy(refusal, remote):
    assert refusal({}, **remote) == refusal(PROXIED, **remote) == "not_open"
    assert refusal(OPEN, **remote) is None


@pytest.mark.parametrize(
    "local",
    [
        {"client": "127.0.0.2", "server": "127.0.0.3"},
        {"client": "::1", "server": "::1"},
        {"client": "::ffff:127.0.0.1"},
        {"x_forwarded_for": "::1, 127.0.0.1:4711"},
        {"forwarded": f'for="[::1]:4711";by={OUR_ADDRESS}'},
    ],
    ids=str,
)
def test_this_machine_is_answered(refusal, local):
    assert refusal({}, **local) is None


def test_a_proxy_that_believes_every_forwarding_header_lets_nobody_in(api):
    app = ProxyHeadersMiddleware(create_app(api.engine_client, ApiSettings()), trusted_hosts="*")
    assert ask(app, client=STRANGER, server=OUR_ADDRESS, x_forwarded_for=HERE)[0] == 403


@pytest.mark.parametrize(
    ("host", "closed", "opened"),
    [
        *((name, True, True) for name in ("LocalHost:9", "[::1]:80", "0.0.0.0", "a.localhost")),
        ("host.docker.internal:8000", True, True),
        *((name, False, True) for name in (OUR_ADDRESS, "gptj:8080", "gptj.ml.svc.cluster.local")),
        *((name, False, False) for name in ("elsewhere.example", "localhost.elsewhere.example")),
        *((name, False, False) for name in ("127.0.0.1.example", "[::1", "", "é.example")),
    ],
)
def test_a_foreign_host_is_refused(refusal, host, closed, opened):
    assert refusal({}, host=host) == (None if closed else "foreign_host")
    assert refusal(OPEN, host=host) == (None if opened else "foreign_host")
    assert refusal({"allowed_hosts": "*"}, host=host) is None


@pytest.mark.parametrize(
    "origin",
    ["https://elsewhere.example", "null", "", "http://127.0.0.1:3000", "http://127.0.0.1:80000"],
)
def test_a_foreign_origin_is_refused(refusal, origin):
    for settings in ({}, OPEN, {"allowed_hosts": "*"}, {"cors_origins": "https://app.example"}):
        assert refusal(settings, origin=origin) == "foreign_origin"
    assert refusal({"cors_origins": "*"}, origin=origin) is None


def test_its_own_pages_listed_ones_and_a_named_proxys_are_answered(refusal):
    assert refusal({}, origin="http://127.0.0.1:8000") is None
    assert refusal({"cors_origins": "https://app.example"}, origin="https://app.example") is None
    assert refusal(PROXIED, host="gptj.example:8443", origin="https://gptj.example:8443") is None
    assert refusal(PROXIED, origin="https://gptj.example") is None
    assert refusal(PROXIED, host="other.example") == "foreign_host"


def test_a_key_is_enough_from_anywhere_and_under_any_name(refusal):
    remote = {"client": STRANGER, "host": "gptj.example", "origin": "https://app.example"}
    assert refusal({"api_key": "sesame"}, authorization="Bearer sesame", **remote) is None


@pytest.mark.parametrize("header", ["Host", "Origin"])
def test_a_foreign_pages_request_never_reaches_the_engine(api, header):
    value = {"Host": "elsewhere.example", "Origin": "https://elsewhere.example"}[header]
    steps = api.engine_client.stats().steps
    with serving(api.engine_client) as server:
        reply = server.post("/v1/completions", {"prompt": "a"}, headers={header: value})
    assert reply.status_code == 403 and "elsewhere.example" in reply.text
    assert api.engine_client.stats().steps == steps


@pytest.mark.parametrize(
    "bad",
    [
        {"allowed_hosts": "https://gptj.example"},
        {"allowed_hosts": "gptj.example:443"},
        {"allowed_hosts": "*.example"},
        {"allow_anonymous": True, "api_key": "sesame"},
        {"allow_anonymous": True, "api_key_file": "keys"},
    ],
    ids=str,
)
def test_settings_that_could_not_mean_what_they_say_are_refused(bad):
    with pytest.raises(SettingsError, match=f"^{next(iter(bad))}: "):
        ApiSettings(**bad)
