"""What real clients send: other names for fields and models, and what `lenient` lets pass."""

import logging
from dataclasses import replace

import pytest

from serve_app import Client
from serve_app.api.served_model import ModelNames
from serve_app.settings.api import ApiSettings
from tests.support.constraints import SCHEMA, fits_schema
from tests.support.http import serving

ROUTE = "/v1/completions"
GREEDY = {"temperature": 0, "return_token_ids": True}
STRICT = [{"model": "gpt-4"}, {"prompt": [5] * 2045, "max_tokens": 9}]


def message(reply):
    return reply.json()["error"]["message"]


def test_other_spellings_of_options(api):
    usual = api.choice("a", max_tokens=3, logprobs=2, **GREEDY)
    other = {"max_completion_tokens": 3, "logprobs": True, "top_logprobs": 2}
    idle = {"spaces_between_special_tokens": True, "stop": [f"no {n}" for n in range(64)]}
    assert api.choice("a", **other, **idle, **GREEDY) == usual
    assert api.choice("a", logprobs=False)["logprobs"] is None


def test_usage_in_every_chunk(api):
    stats = {"include_usage": True, "continuous_usage_stats": True, "include_obfuscation": False}
    *chunks, last = api.events(prompt="a", stream_options=stats, **GREEDY)
    sent = 0
    for chunk in chunks:
        sent += len(chunk["choices"][0]["token_ids"])
        assert chunk["usage"]["completion_tokens"] == sent
    assert last["usage"]["completion_tokens"] == sent == 16


def test_stop_tokens_and_keeping_the_stop(trained_api, trained_reference):
    prompt, [blue] = "red, green, blue, " * 5 + "red,", trained_reference.ids(" blue")
    for stop, kept in [({"stop_token_ids": [blue]}, " blue"), ({"stop": " blu"}, " blu")]:
        for keep in (False, True):
            choice = trained_api.choice(prompt, **stop, include_stop_str_in_output=keep, **GREEDY)
            assert (choice["text"], choice["finish_reason"]) == (" green," + kept * keep, "stop")
    held = trained_api.choice(prompt, stop_token_ids=[blue], min_tokens=5, **GREEDY)
    assert blue not in held["token_ids"][:5]


def test_allowed_tokens_equal_transformers(api, reference):
    allowed = [3, 77, 50000, 50255]
    ids = [5, 6, *api.choice([5, 6], allowed_token_ids=allowed, **GREEDY)["token_ids"]]
    best = reference.distributions(ids[:-1])[1:, allowed].argmax(1)
    assert ids[2:] == [allowed[place] for place in best]
    assert "50399" in message(api.post(ROUTE, {"allowed_token_ids": [50400]}))


def test_special_tokens_can_be_skipped(api):
    body = {"allowed_token_ids": [50256, 64], "ignore_eos": True, "seed": 1, "logprobs": 0}
    shown, skipped = (api.choice("a", skip_special_tokens=skip, **body) for skip in (False, True))
    assert shown["text"] != skipped["text"] == shown["text"].replace("<|endoftext|>", "")
    assert skipped["logprobs"]["text_offset"][-1] <= len(skipped["text"])
    stopped = api.choice("a", skip_special_tokens=True, stop="<|endoftext|>", **body)
    assert stopped["text"] == shown["text"].partition("<")[0]


def test_the_client_takes_constraints(trained_api):
    with Client(trained_api.url) as client:
        [choice] = client.generate("JSON:", structured_outputs={"json": SCHEMA}, max_tokens=80)
    assert fits_schema(choice.text)


def test_a_refusal_names_every_unknown_field_and_logs_the_first(api, caplog):
    with caplog.at_level(logging.INFO, "serve_app.api"):
        reply = api.post(ROUTE, {"colour": 0, "temprature": 1, "stop_token": 1, "tfs\n": 1})
        api.get("/health")
    assert message(reply).startswith(
        "colour: is not a supported field; neither are temprature (did you mean temperature?), "
    )
    assert "tfs\\n" in message(reply) and "return_token_ids" not in message(reply)
    assert "400 id=" in caplog.text and " field=colour " in caplog.text


@pytest.mark.parametrize("body", STRICT)
def test_what_lenient_lifts_says_so(api, lenient_api, body):
    assert "lenient=true" in message(api.post(ROUTE, body))
    assert lenient_api.ask(ROUTE, **body, ignore_eos=True)["usage"]["completion_tokens"] in (3, 16)


def test_lenient_still_refuses_the_rest(lenient_api):
    for body in ({"prompt": [5] * 2048}, {"top_p": 2}, {"colour": 0}):
        assert "lenient" not in message(lenient_api.post(ROUTE, body))


def test_served_names_replace_the_source(api):
    with serving(api.engine_client, served_names=["first", "org/second"]) as server:
        assert [m["id"] for m in server.get("/v1/models").json()["data"]] == ["first", "org/second"]
        assert server.get("/v1/models/org/second").json()["id"] == "org/second"
        assert server.ask(ROUTE, model="org/second")["model"] == "first"
        reply = server.post(ROUTE, {"model": "tiny"})
        assert reply.status_code == 404 and api.engine_client.engine.info.name not in reply.text


def test_a_folder_answers_to_its_spellings_and_a_hub_id_to_any_case(api, tiny_folder):
    info = replace(api.engine_client.engine.info, working_folder=str(tiny_folder.parent))
    names = ModelNames(info, ApiSettings())
    for name in (
        "tiny",
        "./tiny/",
        f"{tiny_folder}/",
        f"{tiny_folder}/../tiny",
        f"{tiny_folder}//.",
    ):
        assert names.answers_to(name)
    assert not any(map(names.answers_to, ["Tiny", "other/tiny", "", "\0", "~nobody/tiny"]))
    hub = ModelNames(replace(info, name="EleutherAI/gpt-j-6b", source_paths=()), ApiSettings())
    assert hub.answers_to("eleutherai/GPT-J-6B") and not hub.answers_to("gpt-j-6b")
