import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from serve_app.errors import OverloadedError, UnavailableError
from serve_app.protocol.chain import Chain
from serve_app.protocol.options import Options
from tests.support.constraints import SUMS, is_sum
from tests.support.http import Troubled, serving, wait_until

GENERATE, STREAM = "/api/v1/generate", "/api/extra/generate/stream"
CHECK, ABORT = "/api/extra/generate/check", "/api/extra/abort"
GREEDY = {"temperature": 0, "rep_pen": 1, "max_length": 8}
LONG = {"prompt": "a", "max_length": 30000, "max_context_length": 32000, "attention_window": 32}


def text(api, prompt, **body):
    [result] = api.ask(GENERATE, prompt=prompt, **GREEDY | body)["results"]
    return result["text"]


def frames(reply):
    assert re.fullmatch(r"(event: message\ndata: [^\n]+\n\n)+", reply.content.decode())
    return [json.loads(data) for data in re.findall("data: (.+)", reply.content.decode())]


@pytest.fixture
def seen(api, monkeypatch):
    requests, run = [], api.engine_client.run
    monkeypatch.setattr(api.engine_client, "run", lambda sent: requests.extend(sent) or run(sent))
    return requests


def test_what_clients_ask_on_connecting(api, reference):
    assert api.get("/api/v1/model").json() == {"result": api.engine_client.engine.info.name}
    assert api.get("/api/v1/info/version").json() == {"result": "1.2.5"}
    version = api.get("/api/extra/version").json()
    assert [version[k] for k in ("result", "version", "protected")] == ["KoboldCpp", "1.49", False]
    assert api.get("/api/extra/true_max_context_length").json() == {"value": 2048}
    ids = reference.ids("Où est 東京?")
    assert api.ask("/api/extra/tokencount", prompt="Où est 東京?") == {
        "value": len(ids),
        "ids": ids,
    }


def test_greedy_text_equals_transformers_streamed_or_not(trained_api, trained_reference):
    expected = trained_reference.text("Once upon a time", 8)
    assert text(trained_api, "Once upon a time", use_story=False, dry_base=1.75) == expected
    pieces = frames(trained_api.post(STREAM, {"prompt": "Once upon a time"} | GREEDY))
    assert "".join(piece["token"] for piece in pieces) == expected
    assert [piece["finish_reason"] for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]


@pytest.mark.parametrize(
    ("memory", "kept"),
    [
        ("", " 5 6 7 8 9"),
        (" a b", " a b 7 8 9"),
        (" a b c d e", " a b c d e"),
        (" a b c d e f", " b c d e f"),
    ],
)
def test_the_prompt_loses_its_front_and_the_memory_stays(api, seen, reference, memory, kept):
    text(api, " 1 2 3 4 5 6 7 8 9", memory=memory, max_context_length=13)
    assert list(seen[0].prompt) == reference.ids(kept)


def test_a_context_beyond_the_models_is_cut_to_it(api, seen):
    text(api, " a" * 3000, max_context_length=8192)
    assert len(seen[0].prompt) == 2040


def test_stops_stay_unless_trimmed(trained_api):
    prompt = "red green\nblue\n" * 6 + "red"
    assert text(trained_api, prompt, stop_sequence=["", "blu"]) == " green\nblu"
    assert text(trained_api, prompt, stop_sequence=["blu"], trim_stop=True) == " green\n"
    assert text(trained_api, prompt, singleline=True) == " green"


def test_the_end_token_can_be_banned_and_a_grammar_given(api):
    assert text(api, "a", logit_bias={"50256": 100}) == ""
    for ban in ("use_default_badwordsids", "ban_eos_token"):
        assert text(api, "a", logit_bias={"50256": 100}, **{ban: True}) == text(api, "a")
    shaped = {
        "grammar": SUMS,
        "max_length": 99,
        "stop_sequence": ["+"],
        "use_default_badwordsids": True,
    }
    assert is_sum(text(api, "a", **shaped))


def test_the_fields_become_stages_in_the_order_asked(api, seen):
    given = {"top_k": 9, "top_a": 0.1, "tfs": 0.9, "typical": 0.8, "min_p": 0.05, "max_length": 1}
    api.ask(GENERATE, prompt="a", **given, sampler_order=[5, 3, 2, 0, 6, 4, 1], rep_pen_range=7)
    api.ask(GENERATE, prompt="a", **given, sampler_order=[4, 3, 2, 1, 0, 5])
    api.ask(GENERATE, prompt="a", **given, mirostat=2, mirostat_tau=3)
    assert [" ".join(request.chain.stages) for request in seen] == [
        "temperature tfs top_p min_p top_k repetition_penalty typical_p top_a",
        "repetition_penalty typical_p tfs top_p min_p top_a top_k temperature",
        "repetition_penalty temperature mirostat",
    ]
    del given["max_length"]
    given["typical_p"] = given.pop("typical")
    stages = given | {"temperature": 0.5, "top_p": 0.9, "repetition_penalty": 1.1}
    assert seen[0].chain == Chain(stages=stages, penalty_range=7, penalty_slope=1)
    for name in ("temperature", "top_k", "top_p", "min_p"):
        assert getattr(seen[0].options, name) == getattr(Options(), name)


def test_a_seed_repeats_and_minus_one_does_not(api):
    seeded, random = (
        {text(api, "a", temperature=2, sampler_seed=seed) for _ in range(2)} for seed in (1, -1)
    )
    assert (len(seeded), len(random)) == (1, 2)
    assert len(api.ask(GENERATE, prompt="a", max_length=1, n=2)["results"]) == 2


def test_an_abort_reaches_only_the_callers_own_generation(api):
    def so_far(key):
        return api.ask(CHECK, genkey=key)["results"][0]["text"]

    with ThreadPoolExecutor(2) as pool:
        mine = pool.submit(api.post, GENERATE, LONG | {"genkey": "A", "bypass_eos": True})
        other = pool.submit(api.post, STREAM, LONG | {"genkey": "B", "bypass_eos": True})
        wait_until(lambda: so_far("A") and so_far("B"))
        stranger = {"X-Forwarded-For": "127.0.0.2"}
        for reply in (api.post(ABORT, data=""), api.post(ABORT, {"genkey": "A"}, headers=stranger)):
            assert reply.json()["success"] == "false"
        begun = so_far("A")
        assert api.ask(ABORT, genkey="A") == {"success": "true", "done": "true"}
        [result] = mine.result().json()["results"]
        assert begun and result["text"].startswith(begun) and result["finish_reason"] == "stop"
        length = len(so_far("B"))
        wait_until(lambda: len(so_far("B")) > length)
        api.ask(ABORT, genkey="B")
        assert frames(other.result())[-1] == {"token": "", "finish_reason": "stop"}
    assert so_far("A") == ""
    api.engine_client.wait_until_idle()


@pytest.mark.parametrize(
    "body",
    [
        {"max_length": 2048},
        {"tfs": 2},
        {"sampler_order": [1, 1]},
        {"grammar": "root ::= x"},
        {"prompt": None},
    ],
)
def test_a_refusal_is_listed_by_its_field(api, body):
    reply = api.post(GENERATE, {"prompt": "a"} | body)
    [field], detail = body, reply.json()["detail"]
    assert reply.status_code == 422 and detail["msg"] == f"{field}: {detail[field][0]}"


def test_failures_before_and_within_a_stream(api):
    with serving(Troubled(api.engine_client, [OverloadedError("full")])) as server:
        reply = server.post(STREAM, {"prompt": "a"})
        assert reply.status_code == 503
        assert reply.json() == {"detail": {"msg": "full", "type": "service_unavailable"}}
    with serving(Troubled(api.engine_client, [UnavailableError("gone")], after=2)) as server:
        assert frames(server.post(STREAM, LONG))[-1]["detail"]["msg"] == "gone"
