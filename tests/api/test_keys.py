"""A file of keys, changed under a running server, and what keys keep apart."""

from concurrent.futures import ThreadPoolExecutor

import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families

from serve_app.api.keys import Keys
from serve_app.errors import SettingsError
from serve_app.settings.api import ApiSettings
from tests.support.http import serving, wait_until


def accepted(server):
    def status(key):
        return server.get("/metrics", headers={"Authorization": f"Bearer {key}"}).status_code

    return [key for key in ("fixed", "old", "new", "") if status(key) == 200]


def test_keys_rotate_and_a_broken_file_opens_nothing(api, tmp_path):
    (file := tmp_path / "keys").write_text("old\n")
    with serving(api.engine_client, api_key="fixed", api_key_file=file) as server:
        assert accepted(server) == ["fixed", "old"]
        for text, keys in [
            ("old\nnew", ["old", "new"]),
            ("", []),
            ("a b\nnew", []),
            ("new", ["new"]),
        ]:
            file.write_text(text)
            assert accepted(server) == ["fixed", *keys]
        file.unlink()
        assert accepted(server) == ["fixed"]


def test_only_the_operator_sees_other_keys_in_the_metrics(api, tmp_path, monkeypatch):
    registry = prometheus_client.CollectorRegistry()
    counter = prometheus_client.Counter("tokens", "Used.", ["key"], registry=registry)
    for name, count in {"": 1, "sales": 20, "support": 300, "legal": 4000}.items():
        counter.labels(name).inc(count)

    async def page():
        return prometheus_client.generate_latest(registry)

    monkeypatch.setattr(api.engine_client, "metrics", page)
    (file := tmp_path / "keys").write_text("k1 name=sales\nk2\nk3 name=operator\n")
    with serving(api.engine_client, api_key="fixed", api_key_file=file) as server:

        def seen(key):
            text = server.get("/metrics", headers={"Authorization": f"Bearer {key}"}).text
            samples = [one for own in text_string_to_metric_families(text) for one in own.samples]
            counts = {one.labels["key"]: one.value for one in samples if one.name == "tokens_total"}
            assert {one.labels["key"] for one in samples} == set(counts)
            return counts

        assert seen("fixed") == seen("k3") == {"": 1, "sales": 20, "support": 300, "legal": 4000}
        assert seen("k1") == {"": 4301, "sales": 20}
        assert seen("k2") == {"": 4321}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (file := tmp_path / "keys").write_bytes("old \r\n\r\n# Zoë's\r\n\tnew".encode(encoding))
    keys = Keys(ApiSettings(api_key_file=file))
    assert [key for key in ("old", "new", "#", "") if keys.identify(key)] == ["old", "new"]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (None, "cannot be read"),
        (b"# none\n", "has no keys"),
        (b"a\ns3cr3t key", "line 2 of"),
        (b"a name=s3cr3t k", "line 1 of"),
        (b"a name=x\na name=y", "repeats an earlier key with a different name"),
        (b"a name=b\nb", "uses a key as a name"),
    ],
)
def test_a_bad_file_stops_the_start_and_is_not_quoted(tmp_path, data, words):
    if data:
        (tmp_path / "keys").write_bytes(data)
    with pytest.raises(SettingsError, match=words) as refusal:
        Keys(ApiSettings(api_key_file=tmp_path / "keys"))
    assert "s3cr3t k" not in str(refusal.value).replace(str(tmp_path), "")


@pytest.fixture(scope="module")
def two_keys(api, tmp_path_factory):
    file = tmp_path_factory.mktemp("keys") / "keys"
    file.write_text("first\nsecond\n")
    with serving(api.engine_client, api_key_file=file) as server:
        yield server


def ask_as(key, server, path, **body):
    reply = server.post(path, body, headers={"Authorization": f"Bearer {key}"})
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_a_keys_id_is_the_same_in_every_ingress_and_is_not_the_key(tmp_path):
    (file := tmp_path / "keys").write_text("first\nsecond\n")
    listed, fixed = Keys(ApiSettings(api_key_file=file)), Keys(ApiSettings(api_key="first"))
    assert listed.identify("first") == fixed.identify("first") != listed.identify("second")
    assert "first" not in listed.identify("first").id


def test_a_second_key_finds_none_of_the_firsts_prompt_in_the_cache(two_keys):
    def cached(key):
        body = {"prompt": list(range(7000, 7070)), "max_tokens": 1}
        usage = ask_as(key, two_keys, "/v1/completions", **body)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in ("first", "first", "second", "second")] == [0, 64, 0, 64]


def test_a_second_key_can_neither_read_nor_abort_the_firsts_generation(two_keys):
    def text(key):
        found = ask_as(key, two_keys, "/api/extra/generate/check", genkey="KCPP1")
        return found["results"][0]["text"]

    def abort(key):
        return ask_as(key, two_keys, "/api/extra/abort", genkey="KCPP1")["success"]

    endless = {"max_length": 30000, "max_context_length": 32000, "attention_window": 32}
    body = {"prompt": "a", "bypass_eos": True, "genkey": "KCPP1"} | endless
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ask_as, "first", two_keys, "/api/v1/generate", **body)
        wait_until(lambda: text("first"))
        outcomes = (text("second"), abort("second"), abort("first"))
    assert outcomes == ("", "false", "true")


def test_kobold_is_told_that_a_file_of_keys_protects_the_server(api, two_keys):
    version = two_keys.get("/api/extra/version", headers={"Authorization": "Bearer first"})
    assert version.json()["protected"] is True
    assert api.get("/api/extra/version").json()["protected"] is False


def test_the_log_names_the_key_and_the_model_but_nothing_that_a_client_chose(api, tmp_path, caplog):
    (file := tmp_path / "keys").write_text("s3cr3t  name=ada@lab\nname=plain\n")
    caplog.set_level("INFO", "serve_app.api")
    settings = {"api_key_file": file, "served_names": "our model", "lenient": True}
    with serving(api.engine_client, **settings) as server:
        for key in ("s3cr3t", "name=plain"):
            ask_as(key, server, "/v1/completions", model="anything", max_tokens=1)
    named, unnamed = (line for line in caplog.messages if line.startswith("POST"))
    assert named.endswith(" key=ada@lab model=our%20model") and "key=" not in unnamed
    assert not any(word in caplog.text for word in ("s3cr3t", "plain", "anything"))
