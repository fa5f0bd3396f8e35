import json
from statistics import fmean

import pytest

from serve_app.errors import OverloadedError, UnavailableError
from tests.support.constraints import SCHEMA, fits_schema
from tests.support.http import POISON, Troubled, event_data, serving

PROMPT = "The meaning of life is"


def generate(api, inputs=PROMPT, path="/generate", **parameters):
    return api.ask(path, inputs=inputs, parameters={"max_new_tokens": 8} | parameters)


def events(api, inputs=PROMPT, **parameters):
    reply = api.post("/generate_stream", {"inputs": inputs, "parameters": parameters})
    return list(map(json.loads, event_data(reply)))


def test_it_is_greedy_unless_asked_and_the_root_gives_the_full_text(trained_api, trained_reference):
    text = trained_reference.text(PROMPT, 8)
    assert generate(trained_api, unknown=None) == {"generated_text": text}
    assert generate(trained_api, path="/") == [{"generated_text": PROMPT + text}]
    assert generate(trained_api, path="/", return_full_text=False) == [{"generated_text": text}]
    for way in ({"do_sample": True}, {"temperature": 1.5}, {"top_k": 40.0}):
        ours = {name: value for name, value in way.items() if name != "do_sample"}
        expected = trained_api.choice(PROMPT, max_tokens=8, seed=1, **ours)["text"]
        assert generate(trained_api, seed=1, **way)["generated_text"] == expected != text


def test_details_equal_transformers(trained_api, trained_reference):
    found = generate(trained_api, details=True, decoder_input_details=True, top_n_tokens=2)
    details, ids = found["details"], trained_reference.ids(PROMPT)
    ids += trained_reference.greedy(ids, 8)
    tokens = details["prefill"] + details["tokens"]
    assert [token["id"] for token in tokens] == ids
    assert "".join(token["text"] for token in tokens) == PROMPT + found["generated_text"]
    logprobs = [token["logprob"] for token in tokens]
    assert logprobs[0] is None
    assert logprobs[1:] == pytest.approx(trained_reference.logprobs(ids), abs=0.01)
    assert [top[0] for top in details["top_tokens"]] == details["tokens"]
    assert [details[k] for k in ("finish_reason", "generated_tokens", "seed")] == [
        "length",
        8,
        None,
    ]


def test_a_stream_has_an_event_for_each_token_even_when_they_come_together(trained_api):
    prompt = "a 😀 b " * 6
    *pieces, last = found = events(trained_api, prompt, max_new_tokens=20, details=True)
    assert [event["index"] for event in found] == list(range(1, 21))
    assert {(event["generated_text"], event["details"]) for event in pieces} == {(None, None)}
    assert "😀" in last["generated_text"] == "".join(event["token"]["text"] for event in found)
    assert (
        last["generated_text"] == trained_api.choice(prompt, temperature=0, max_tokens=20)["text"]
    )
    assert last["details"]["generated_tokens"] == 20 and last["details"]["input_length"] > 18


def test_endings(trained_api):
    found = generate(trained_api, "red, green, blue, " * 5 + "red,", stop=["blu"], details=True)
    assert (found["generated_text"], found["details"]["finish_reason"]) == (
        " green, blue",
        "stop_sequence",
    )
    [last] = events(trained_api, logit_bias={"0": 100}, details=True)
    assert last["token"]["special"] and last["token"]["text"] == "<|endoftext|>"
    assert (last["generated_text"], last["details"]["finish_reason"]) == ("", "eos_token")


def test_the_default_length_truncation_best_of_and_seeds(api):
    found = generate(api, " a" * 3000, max_new_tokens=None, truncate=2045, details=True)
    assert found["details"]["generated_tokens"] == 3
    details = generate(api, best_of=3, do_sample=True, seed=-1, details=True)["details"]
    merits = [
        fmean(token["logprob"] for token in one["tokens"])
        for one in (details, *details["best_of_sequences"])
    ]
    assert len(merits) == 3 and merits == sorted(merits, reverse=True)
    again = generate(api, best_of=3, do_sample=True, seed=details["seed"], details=True)["details"]
    assert details["seed"] >= 0
    assert [t["id"] for t in again["tokens"]] == [t["id"] for t in details["tokens"]]


def test_grammars(trained_api):
    for grammar in (
        {"type": "json", "value": SCHEMA},
        {"type": "json_schema", "value": {"schema": SCHEMA}},
    ):
        assert fits_schema(
            generate(trained_api, grammar=grammar, max_new_tokens=80)["generated_text"]
        )
    digits = generate(trained_api, grammar={"type": "regex", "value": "[0-9]{3}"})["generated_text"]
    assert digits.isdecimal() and len(digits) == 3


@pytest.mark.parametrize(
    ("parameters", "start"),
    [
        ({"max_new_tokens": 3000}, "max_new_tokens: "),
        ({"top_p": 2}, "top_p: "),
        ({"best_of": 2}, "best_of: "),
        ({"watermark": True}, "watermark: "),
        ({"adapter_id": "other"}, "adapter_id: "),
        ({"grammar": {"type": "regex", "value": "("}}, "grammar: "),
        ({"grammar": {"type": "lark"}}, "grammar: "),
    ],
)
@pytest.mark.parametrize("path", ["/", "/generate", "/generate_stream"])
def test_refusals(api, path, parameters, start):
    reply = api.post(path, {"inputs": PROMPT, "parameters": parameters})
    assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
    assert reply.json()["error"].startswith(start)


@pytest.mark.parametrize(
    "misplaced",
    [
        {"top_k": 5},
        {"temperature": 0},
        {"seed": 0},
        {"do_sample": False},
        {"return_full_text": False},
    ],
)
def test_a_parameter_outside_parameters_is_refused_even_at_zero(api, misplaced):
    reply = api.post("/", {"inputs": "a " * 2040} | misplaced)
    assert reply.status_code == 422
    assert reply.json()["error"] == f"{next(iter(misplaced))}: belongs inside parameters"


def test_a_parameter_outside_parameters_passes_if_it_asks_for_nothing(api):
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 8}}
    assert api.ask("/generate", **body, seed=None, details=False, top_k=0) == generate(api)


def test_failures_before_and_within_a_stream(api):
    poisoned = api.engine_client.engine.processor.tokenizer.decode([POISON])
    reply = api.post("/generate", {"inputs": poisoned})
    assert (reply.status_code, reply.json()["error_type"]) == (424, "generation")
    with serving(Troubled(api.engine_client, [OverloadedError("full")])) as server:
        reply = server.post("/", {"inputs": "a"})
        assert (reply.status_code, reply.json()) == (
            429,
            {"error": "full", "error_type": "overloaded"},
        )
    with serving(Troubled(api.engine_client, [UnavailableError("gone")], after=2)) as server:
        found = events(server, max_new_tokens=500)
        assert found[0]["index"] == 1
        assert found[-1] == {"error": "gone", "error_type": "incomplete_generation"}


def test_the_root_needs_the_key_for_post_alone(api):
    with serving(api.engine_client, api_key="sesame", served_names="mine") as server:
        assert server.get("/").ok and server.get("/info").status_code == 401
        assert server.post("/", {"inputs": "a"}).status_code == 401
        info = server.get("/info", headers={"Authorization": "Bearer sesame"}).json()
        assert (info["model_id"], info["max_total_tokens"]) == ("mine", 2048)
