import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.protocol.options import Options

PROMPT = "The meaning of life is"
COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def test_every_form_of_prompt_gives_the_text_of_transformers(api, reference):
    texts = [PROMPT, "Hello"]
    ids = [reference.ids(text) for text in texts]
    wanted = [reference.text(text, 6) for text in texts]
    for prompt, count in [(texts[0], 1), (ids[0], 1), (texts, 2), (ids, 2)]:
        reply = api.ask("/v1/completions", prompt=prompt, max_tokens=6, temperature=0)
        assert [choice["text"] for choice in reply["choices"]] == wanted[:count]


def test_choices_are_numbered_by_prompt_and_usage_counts_each_prompt_once(api):
    reply = api.ask("/v1/completions", prompt=[PROMPT, "Hi"], n=2, max_tokens=3, echo=True, seed=0)
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
    assert [choice["text"][:2] for choice in reply["choices"]] == ["Th", "Th", "Hi", "Hi"]
    assert {choice["finish_reason"] for choice in reply["choices"]} == {"length"}
    usage = reply["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) == (
        6,
        12,
        18,
    )
    assert reply["model"] == api.engine_client.engine.info.name


def test_usage_reports_a_reused_prefix(api):
    body = {"prompt": list(range(700, 740)), "max_tokens": 1}
    usages = [api.ask("/v1/completions", **body)["usage"] for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 32]


def test_null_is_the_default_for_every_field(api):
    names = list(Options.model_fields)
    names += ["model", "echo", "stream", "stream_options", "suffix", "user", "return_token_ids"]
    assert api.choice(PROMPT, **dict.fromkeys(names) | {"seed": 5}) == api.choice(PROMPT, seed=5)


@pytest.mark.slow
@settings(max_examples=25)
@given(
    prompt=st.lists(st.text(max_size=12), min_size=1, max_size=2),
    options=st.fixed_dictionaries(
        {"seed": st.integers(0, 99), "max_tokens": st.integers(0, 12), "n": st.integers(1, 2)},
        optional={
            "echo": st.just(True),
            "logprobs": st.integers(0, 3),
            "stop": st.lists(st.sampled_from(["e", "s ", "n a"]), max_size=2),
            "stream_interval": st.integers(1, 5),
            "logit_bias": st.just({"47249": 17, "222": 17, "50256": 12}),
        },
    ),
)
def test_a_stream_adds_up_to_the_whole_reply(api, prompt, options):
    body = {"prompt": prompt, "return_token_ids": True, **options}
    whole = api.ask("/v1/completions", **body)
    *chunks, last = api.events(**body, stream_options={"include_usage": True})
    assert last["choices"] == []
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    for wanted in whole["choices"]:
        pieces = [c for chunk in chunks for c in chunk["choices"] if c["index"] == wanted["index"]]
        assert "".join(piece["text"] for piece in pieces) == wanted["text"]
        assert [n for piece in pieces for n in piece["token_ids"]] == wanted["token_ids"]
        reasons = [piece["finish_reason"] for piece in pieces]
        assert reasons == [None] * (len(pieces) - 1) + [wanted["finish_reason"]]
        if "logprobs" in options:
            table = {k: [x for piece in pieces for x in piece["logprobs"][k]] for k in COLUMNS}
            assert table["tokens"] == wanted["logprobs"]["tokens"]
            assert table["text_offset"] == wanted["logprobs"]["text_offset"]
            logprobs = wanted["logprobs"]["token_logprobs"]
            assert table["token_logprobs"] == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("prompt", ["naïve 😀 text", "", [64, 47249]])
def test_text_offsets_point_at_their_tokens(api, prompt, echo):
    bias = {"47249": 16, "222": 16}
    for seed in range(4):
        choice = api.choice(prompt, echo=echo, logprobs=0, logit_bias=bias, seed=seed)
        table = choice["logprobs"]
        for token, offset in zip(table["tokens"], table["text_offset"], strict=True):
            if not token.startswith(("bytes:", "<|endoftext|>")):
                assert choice["text"][offset:].startswith(token)


def test_echo_gives_what_truncation_left(api):
    assert (
        api.choice(PROMPT, echo=True, max_tokens=0, truncate_prompt_tokens=2)["text"] == " life is"
    )


def test_stream_interval_gathers_tokens(api):
    chunks = api.events(prompt=PROMPT, max_tokens=12, stream_interval=5, return_token_ids=True)
    sizes = [len(chunk["choices"][0]["token_ids"]) for chunk in chunks]
    assert sum(sizes) == 12
    assert all(size >= 5 for size in sizes[:-1])


def test_beams_and_their_scores_equal_transformers(api, reference):
    options = {"num_beams": 3, "length_penalty": 0.8}
    wanted = reference.model.generate(
        torch.tensor([reference.ids(PROMPT)]),
        max_new_tokens=6,
        num_return_sequences=2,
        suppress_tokens=list(range(50258, 50400)),
        output_scores=True,
        return_dict_in_generate=True,
        **options,
    )
    choices = api.ask(
        "/v1/completions", prompt=PROMPT, max_tokens=6, n=2, return_token_ids=True, **options
    )["choices"]
    assert [choice["token_ids"] for choice in choices] == wanted.sequences[:, 5:].tolist()
    scores = [choice["beam_score"] for choice in choices]
    assert scores == pytest.approx(wanted.sequences_scores.tolist(), abs=1e-3)


def test_the_harness_can_sum_and_test_greediness_even_before_the_end_token(api, reference):
    context = reference.ids(PROMPT)
    continuations = [reference.greedy(context, 3), [11, 12, 13]]
    choices = api.ask(
        "/v1/completions",
        prompt=[context + continuation for continuation in continuations],
        **{"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0, "seed": 1234},
        logit_bias={"50256": 100},
    )["choices"]
    for choice, continuation, greedy in zip(choices, continuations, [True, False], strict=True):
        table = choice["logprobs"]
        assert (table["tokens"][-1], choice["finish_reason"]) == ("<|endoftext|>", "stop")
        logprobs, tops = table["token_logprobs"][5:-1], table["top_logprobs"][5:-1]
        assert logprobs == pytest.approx(reference.logprobs(context + continuation)[-3:], abs=1e-3)
        assert (logprobs == [max(top.values()) for top in tops]) is greedy


def test_tokens_with_one_spelling_keep_distinct_keys(trained_api):
    twins = {"    ": (252, 50274), "  ": (245, 50276)}
    code = "def f(x):\n    if x:\n        return 1\n"
    for spelling, ids in twins.items():
        for token in ids:
            assert trained_api.ask("/detokenize", tokens=[token]) == {"prompt": spelling}
            table = trained_api.choice(code, max_tokens=1, logprobs=20, logit_bias={token: 100})
            table = table["logprobs"]
            assert table["top_logprobs"][0][spelling] == table["token_logprobs"][0]
            assert len(table["top_logprobs"][0]) >= 20


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"suffix": "end"}, "suffix", "not supported"),
        ({"temprature": 1}, "temprature", "did you mean temperature?"),
        ({"\ud800": 1}, "\\ud800", "not a supported field"),
        ({"prompt": []}, "prompt", "1 to 256"),
        ({"prompt": ["a"] * 257}, "prompt", "1 to 256"),
        ({"prompt": ["a", 1]}, "prompt", "must be a string"),
        ({"prompt": [True]}, "prompt", "must be a string"),
        ({"prompt": [[1], [50400]]}, "prompt", "not 50400 (at index 1)"),
        ({"echo": "yes"}, "echo", "true or false"),
        ({"stream_options": {"usage": True}}, "stream_options", "include_usage"),
        ({"logprobs": 21}, "logprobs", "at most 20"),
        ({"logprobs": "yes"}, "logprobs", "whole number"),
        ({"n": 17}, "n", "at most 16"),
        ({"stop": ["a"] * 65}, "stop", "limit is 64"),
        ({"stop": {"a": 1}}, "stop", "must be"),
        ({"logit_bias": {"a": 1}}, "logit_bias", "token ids"),
        ({"logit_bias": [1]}, "logit_bias", "mapping"),
        ({"max_tokens": 10**400}, "max_tokens", "too large"),
        ({"soft_prompt": "/etc/passwd"}, "soft_prompt", "loaded: 0 (pirate)"),
        ({"stream": True, "num_beams": 2}, "stream", "num_beams"),
        ({"stream": True, "best_of": 2}, "stream", "best_of"),
        ({"attention_window": 32, "prefix_lm": True}, "prefix_lm", "attention_window"),
        ({"n": 8, "max_tokens": 2000}, "max_tokens", "KV cache"),
        ({"n": 8, "max_tokens": 2000, "stream": True}, "max_tokens", "KV cache"),
        ({"prompt": ["a"] * 65, "n": 16}, "prompt", "1024 sequences"),
        ({"prompt": ["a"] * 200, "n": 2, "max_tokens": 2000}, "prompt", "524288 tokens"),
        ({"prompt": ["a"] * 30, "logprobs": 20, "max_tokens": 2000}, "logprobs", "1048576"),
    ],
)
def test_a_refusal_names_the_field_and_costs_no_model_work(api, body, field, words):
    steps = api.engine_client.stats().steps
    reply = api.post("/v1/completions", body)
    error = reply.json()["error"]
    assert (reply.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"] == field
    assert error["message"].startswith(f"{field}: ")
    assert words in error["message"]
    assert api.engine_client.stats().steps == steps


@settings(max_examples=60)
@given(
    path=st.sampled_from(["/v1/completions", "/generate", "/score"]),
    field=st.sampled_from([*Options.model_fields, "prompt"]),
    value=st.recursive(
        st.booleans() | st.floats() | st.integers(-3, 40) | st.text(st.characters(), max_size=3),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
        max_leaves=3,
    ),
)
def test_any_json_value_is_served_or_refused_by_name(api, path, field, value):
    key = "text" if path == "/score" else "prompt"
    reply = api.post(path, {key: "a", field: value})
    assert reply.status_code == 200 or (reply.status_code == 400 and field in reply.text)


@pytest.mark.parametrize(
    ("body", "param", "code"),
    [
        ({"prompt": "a" * 256}, "prompt", "context_length_exceeded"),
        ({"prompt": "a" * 9999}, "prompt", "context_length_exceeded"),
        ({"prompt": "a", "max_tokens": 256}, "max_tokens", "context_length_exceeded"),
        ({"prompt": "a", "min_tokens": 256}, "min_tokens", "context_length_exceeded"),
        ({"prompt": "a", "max_tokens": 200, "n": 2}, "max_tokens", "context_length_exceeded"),
        ({"prompt": "a", "max_tokens": -1}, "max_tokens", None),
    ],
)
def test_what_does_not_fit_the_context_or_the_cache_has_openais_code(
    cramped_api, body, param, code
):
    error = cramped_api.post("/v1/completions", body).json()["error"]
    assert (error["param"], error["code"]) == (param, code)
