"""A request means what its sender means, in whichever server's words it is written."""

import json
import re

import jsonschema
import pytest

from serve_app import LLM, Client
from serve_app.errors import RequestError
from serve_app.protocol.options import Options
from tests.support import engines
from tests.support.constraints import SCHEMA, SUMS, fits_schema, is_sum
from tests.support.http import serving

pytestmark = pytest.mark.slow

ROUTE, CHAT, KOBOLD = "/v1/completions", "/v1/chat/completions", "/api/v1/generate"
HELLO = [{"role": "user", "content": "Hello"}]
REPEATS = "red, green, blue, " * 5 + "red,"


def text_from(api, route, prompt, **fields):
    """The new text, from any dialect."""
    if route == "tgi":
        return api.ask("/generate", inputs=prompt, parameters=fields)["generated_text"]
    if route == "/generate":
        return api.ask(route, text=prompt, **fields)["completion"].removeprefix(prompt)
    if route == KOBOLD:
        return api.ask(route, prompt=prompt, **fields)["results"][0]["text"]
    if route == CHAT:
        reply = api.ask(route, messages=[{"role": "user", "content": prompt}], **fields)
        return reply["choices"][0]["message"]["content"]
    return api.choice(prompt, **fields)["text"]


def refusal(api, route, **fields):
    bodies = {
        "tgi": ("/generate", {"inputs": "a", "parameters": fields}),
        "/generate": (route, {"text": "a"} | fields),
        CHAT: (route, {"messages": HELLO} | fields),
    }
    reply = api.post(*bodies.get(route, (route, {"prompt": "a"} | fields)))
    assert reply.status_code in (400, 422), reply.text
    return reply.text


every_route = pytest.mark.parametrize("route", [ROUTE, CHAT, "/generate", "tgi", KOBOLD])


@every_route
def test_a_seed_of_minus_one_is_random(api, route):
    fields = {"seed": -1, "max_tokens": 8, "temperature": 2}
    assert text_from(api, route, "a", **fields) != text_from(api, route, "a", **fields)
    fields["seed"] = -2
    assert text_from(api, route, "a", **fields) == text_from(api, route, "a", **fields)


@every_route
def test_a_constraint_with_no_length_runs_to_its_end(api, route):
    pattern = "(ab ){120}end"
    assert re.fullmatch(pattern, text_from(api, route, "a", guided_regex=pattern))


def test_the_python_api_reads_a_seed_and_a_constraint_the_same_way(narrow_folder):
    llm = LLM(narrow_folder, kv_cache_tokens=512)
    assert llm.generate("a", seed=-1)[0].text != llm.generate("a", seed=-1)[0].text
    [output] = llm.generate("a", structured_outputs={"regex": "(ab ){30}"})
    assert (output.text, output.finish_reason) == ("ab " * 30, "stop")
    with pytest.raises(RequestError, match="guided_choice"):
        llm.generate("a", guided_choice=["x"])


def test_a_length_that_was_never_sent_is_cut_to_the_cache(cramped_api):
    reply = cramped_api.ask(CHAT, messages=HELLO, n=4, ignore_eos=True)
    assert [choice["finish_reason"] for choice in reply["choices"]] == ["length"] * 4
    assert 128 < reply["usage"]["completion_tokens"] <= 256
    assert re.search("max_tokens: .*KV cache", refusal(cramped_api, CHAT, n=4, max_tokens=200))


def test_an_open_length_is_not_counted_as_a_whole_context(api):
    processor, options = api.engine_client.engine.processor, Options(n=4)
    request = processor.request([5] * 10, options, default_tokens=None)
    assert (request.options.max_tokens, request.expected_load) == (2038, 10 + 4 * 256)
    assert processor.request([5] * 10, options.but(max_tokens=2038)).expected_load == 10 + 4 * 2038


@pytest.mark.parametrize("route", [ROUTE, "tgi", KOBOLD])
@pytest.mark.parametrize(
    ("fields", "judge"),
    [
        ({"guided_choice": [" yes", " no"]}, [" yes", " no"].__contains__),
        ({"guided_json": SCHEMA}, fits_schema),
        ({"guided_json": json.dumps(SCHEMA)}, fits_schema),
        ({"guided_grammar": SUMS}, is_sum),
        ({"guided_grammar": '?start: "yes" | "no"'}, ["yes", "no"].__contains__),
        ({"json_schema": SCHEMA}, fits_schema),
        ({"json_schema": {"name": "review", "schema": SCHEMA}}, fits_schema),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, fits_schema),
        ({"structured_outputs": {"json": {"name": "review", "schema": SCHEMA}}}, fits_schema),
    ],
)
def test_other_servers_constraints_hold(api, route, fields, judge):
    assert judge(text_from(api, route, "a", seed=1, **fields))


def test_llama_cpps_grammar_holds_on_a_lenient_server_too(lenient_api):
    assert is_sum(lenient_api.choice("a", grammar=SUMS, seed=1)["text"])


@every_route
@pytest.mark.parametrize(
    "fields",
    [
        {"dry_multiplier": 0.8},
        {"xtc_probability": 0.5},
        {"guidance_scale": 2},
        {"bad_words_ids": [[5]]},
        {"temprature": 0.1},
        {"layer": 2},
        {"logits": True},
        {"forced_eos_token_id": 0},
        {"repeat_last_n": 0, "repeat_penalty": 1.3},
    ],
)
def test_what_would_change_the_result_is_refused_even_by_a_lenient_server(
    lenient_api, route, fields
):
    message = refusal(lenient_api, route, **fields)
    assert next(iter(fields)) in message and "lenient" not in message


@pytest.mark.parametrize(
    ("route", "switch"),
    [
        ("/generate", "return_full_text"),
        ("/generate", "echo"),
        ("tgi", "skip_special_tokens"),
        ("tgi", "include_stop_str_in_output"),
    ],
)
def test_what_a_route_always_does_cannot_be_turned_off(api, route, switch):
    seeded = {"seed": 1, "max_tokens": 2}
    expected = text_from(api, route, "a", **seeded)
    for value in (True, None):
        assert text_from(api, route, "a", **seeded, **{switch: value}) == expected
    assert f"{switch}: is always true" in refusal(api, route, **seeded, **{switch: False})


@pytest.fixture(scope="module")
def ignoring(api):
    with serving(api.engine_client, ignore_fields=["layer", "dry_multiplier"]) as server:
        yield server


@every_route
def test_an_unknown_field_is_dropped_only_if_it_is_empty_or_the_operator_says(api, ignoring, route):
    seeded = {"seed": 1, "max_tokens": 4}
    expected = text_from(api, route, "a", **seeded)
    assert text_from(api, route, "a", layer=None, tags=[], note="", extra={}, **seeded) == expected
    assert "ignore_fields" in refusal(api, route, layer=2)
    if route == KOBOLD:
        assert text_from(api, route, "a", new_sampler=0, new_switch=False, **seeded) == expected
    else:
        assert "layer" in refusal(api, route, layer=0)
    assert text_from(ignoring, route, "a", layer=2, dry_multiplier=0.8, **seeded) == expected
    assert "pooling" in refusal(ignoring, route, pooling="lasttoken")


@pytest.mark.parametrize(
    "fields", [{"pooling": "lasttoken"}, {"embed_dtype": "float16"}, {"use_activation": False}]
)
def test_a_lenient_server_refuses_a_pooling_option_that_it_lacks(lenient_api, fields):
    reply = lenient_api.post("/v1/embeddings", {"input": "a"} | fields)
    assert reply.status_code == 400 and reply.json()["error"]["param"] == next(iter(fields))


@every_route
def test_neutral_values_change_nothing(api, route):
    neutral = {"dry_multiplier": 0, "dry_base": 1.75, "xtc_probability": 0, "guidance_scale": 1}
    neutral |= {"use_beam_search": False, "guided_json": None, "grammar_string": "", "top_a": 0}
    neutral |= {"tfs": 1, "mirostat_mode": 0, "mirostat_tau": 5, "add_bos_token": True}
    fields = {"seed": 1, "max_tokens": 6}
    assert text_from(api, route, "a", **fields, **neutral) == text_from(api, route, "a", **fields)


def test_use_beam_search_is_transformers_beam_search(
    trained_api, trained_folder, trained_reference
):
    ids = trained_reference.ids("The river rose")
    expected = engines.reference_greedy(trained_folder, ids, 8, num_beams=3)
    fields = {"use_beam_search": True, "best_of": 3, "max_tokens": 8, "return_token_ids": True}
    assert trained_api.choice(ids, **fields)["token_ids"] == expected


def test_tgi_honours_no_repeat_ngram_size_and_stop_sequences(
    trained_api, trained_folder, trained_reference
):
    ids = trained_reference.ids(REPEATS)
    expected = engines.reference_greedy(trained_folder, ids, 8, no_repeat_ngram_size=2)
    parameters = {"no_repeat_ngram_size": 2, "max_new_tokens": 8, "details": True}
    details = trained_api.ask("/generate", inputs=REPEATS, parameters=parameters)["details"]
    assert [token["id"] for token in details["tokens"]] == expected
    stopped = text_from(trained_api, "tgi", REPEATS, stop_sequences=[" blue"], max_new_tokens=8)
    assert stopped == " green, blue"


def test_prompt_logprobs_equal_transformers(api, reference):
    ids = [5, 6, 7, 8]
    choice = api.choice(ids, prompt_logprobs=2, max_tokens=1)
    first, *rest = choice["prompt_logprobs"]
    assert first is None and choice["logprobs"] is None
    for token, scores, expected in zip(ids[1:], rest, reference.distributions(ids), strict=False):
        assert {*map(int, scores)} == {token, *expected.topk(2).indices.tolist()}
        assert scores[str(token)]["logprob"] == pytest.approx(expected[token].item(), abs=1e-4)
    with Client(api.url) as client:
        [mine] = client.generate(ids, prompt_logprobs=True, logprobs=2, max_tokens=1)
    for score, scores in zip(mine.prompt_logprobs, rest, strict=True):
        found = dict([(score.token, score.logprob), *score.top])
        assert found == {int(token): entry["logprob"] for token, entry in scores.items()}
    chat = api.ask(CHAT, messages=HELLO, prompt_logprobs=0, max_tokens=1)
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]


@pytest.mark.parametrize("seed", range(4))
def test_a_pattern_property_that_names_a_listed_one_gives_a_valid_object(api, seed):
    schema = {
        "type": "object",
        "properties": {"mark": {"type": "integer"}},
        "required": ["mark"],
        "additionalProperties": False,
        "patternProperties": {"^mark$": {"type": "integer"}},
    }
    comma_first = {"11": 100, "92": 50}  # A comma leads to a dead end, and a brace ends it.
    choice = api.choice("a", guided_json=schema, logit_bias=comma_first, seed=seed)
    jsonschema.validate(json.loads(choice["text"]), schema)


@pytest.mark.parametrize(
    "schema",
    [
        {"name": "text", "age": "integer"},
        {"title": "Review"},
        {"type": "object", "properties": {"address": {"street": "string"}}},
    ],
)
def test_an_object_with_no_schema_keyword_is_refused(api, schema):
    assert "constrain nothing" in refusal(api, ROUTE, structured_outputs={"json": schema})


def test_nested_counted_repeats_work_or_say_what_to_change(trained_api):
    pattern = r"(\w{1,20}\s?){1,50}"
    body = {"prompt": "The", "guided_regex": pattern, "max_tokens": 12, "temperature": 0}
    text = trained_api.ask(ROUTE, **body)["choices"][0]["text"]
    assert re.fullmatch(r"\w+(\s\w+)*\s?", text)
    message = refusal(trained_api, ROUTE, guided_regex=r"((\w{1,99}\s?){1,99},?){1,99}")
    assert "counted repeat" in message


@pytest.mark.parametrize("prompt", ["I was charged twice.\nTeam:", "I was charged twice.\nTeam: "])
def test_a_label_is_read_with_the_space_that_it_follows(trained_api, trained_reference, prompt):
    labels, fields = ["billing", "shipping"], {"temperature": 0, "return_token_ids": True}
    bare = trained_api.choice(prompt, guided_choice=labels, logprobs=0, **fields)
    spaced = trained_api.choice(prompt.strip(), guided_choice=[f" {x}" for x in labels], **fields)
    assert bare["text"] in labels and spaced["text"] == " " + bare["text"]
    assert bare["token_ids"][:-1] == spaced["token_ids"][:-1]
    assert bare["token_ids"][:-1] == trained_reference.ids(spaced["text"])
    pieces = trained_api.events(prompt=prompt, guided_choice=labels, **fields)
    assert "".join(piece["choices"][0]["text"] for piece in pieces) == bare["text"]


def test_a_label_at_the_start_of_a_line_gets_no_space(trained_api, trained_reference):
    choice = trained_api.choice("Team:\n", guided_choice=["billing"], return_token_ids=True)
    assert choice["token_ids"][:-1] == trained_reference.ids("billing")
