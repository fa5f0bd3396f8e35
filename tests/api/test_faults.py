"""Inputs that have broken other servers, each with its right result."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.http import ADDED_TOKEN, ENDLESS, POISON, event_data, wait_until

PROMPT = "The meaning of life is"
END = 50256
# In GPT-2's vocabulary, the first three bytes of 😀 and its last.
EMOJI = [47249, 222]


def long_prompt(length, start=0):
    return [(start + 7919 * n) % 50000 for n in range(length)]


def prompt_logprobs(choice):
    first, *rest = choice["logprobs"]["token_logprobs"]
    assert first is None
    return rest


def streamed(api, prompt, **options):
    return [chunk["choices"][0]["text"] for chunk in api.events(prompt=prompt, **options)]


@pytest.mark.parametrize("temperature", [0, 1e-9])
def test_a_vanishing_temperature_is_greedy(trained_api, trained_reference, temperature):
    choice = trained_api.choice(PROMPT, temperature=temperature, max_tokens=8, logprobs=0)
    assert choice["text"] == trained_reference.text(PROMPT, 8)
    assert all(map(math.isfinite, choice["logprobs"]["token_logprobs"]))


def test_a_short_prompt_scores_the_same_beside_a_long_one(api, reference):
    ids, options = reference.ids(PROMPT), {"echo": True, "logprobs": 0, "max_tokens": 0}
    beside = api.ask("/v1/completions", prompt=[ids, long_prompt(500)], **options)["choices"][0]
    alone = prompt_logprobs(api.choice(ids, **options))
    assert prompt_logprobs(beside) == pytest.approx(alone, abs=1e-4)
    assert alone == pytest.approx(reference.logprobs(ids), abs=1e-4)


def test_the_end_token_in_a_prompt_is_an_ordinary_token(api, reference):
    choice = api.choice("a<|endoftext|>b", temperature=0, max_tokens=5, return_token_ids=True)
    assert choice["token_ids"] == reference.greedy([64, END, 65], 5)


def test_an_empty_prompt_starts_a_document(api, reference):
    choice = api.choice("", temperature=0, max_tokens=5, echo=True)
    assert choice["text"] == reference.text([END], 5)


def test_spaces_are_not_tidied(api):
    text = "y is ? it 's  n't . \r\n\t"
    tokens = api.ask("/tokenize", prompt=text)["tokens"]
    assert api.ask("/detokenize", tokens=tokens) == {"prompt": text}
    assert api.choice(tokens, echo=True, max_tokens=0)["text"] == text
    assert api.ask("/generate", text=text, generate_tokens_limit=0) == {"completion": text}
    assert api.choice("y is", max_tokens=2, logit_bias={"5633": 100})["text"] == " ? ?"


@pytest.mark.parametrize("unit", ["😀🎉", "鬱蒼"])
def test_streams_never_split_a_character(trained_api, trained_reference, unit):
    options = {"temperature": 0, "max_tokens": 11}
    pieces = streamed(trained_api, unit * 6, **options)
    assert unit in "".join(pieces)
    assert "\ufffd" not in "".join(pieces)
    assert "".join(pieces) == trained_api.choice(unit * 6, **options)["text"]
    assert "".join(pieces) == trained_reference.text(unit * 6, 11).rstrip("\ufffd")


@pytest.mark.parametrize(("next_token", "new"), [(EMOJI[1], "😀"), (65, "b")])
def test_an_id_prompt_may_end_inside_a_character(api, next_token, new):
    prompt, options = [64, EMOJI[0]], {"max_tokens": 1, "logit_bias": {next_token: 100}}
    assert "".join(streamed(api, prompt, **options)) == new
    assert api.choice(prompt, echo=True, **options)["text"] == "a" + new


def test_partial_characters_have_distinct_keys(trained_api):
    table = trained_api.choice("😀🎉" * 4, max_tokens=4, temperature=0, logprobs=20)["logprobs"]
    assert "bytes:\\xf0\\x9f" in {key for top in table["top_logprobs"] for key in top}
    assert [len(top) for top in table["top_logprobs"]] == [20] * 4


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        (["r-"], "-yea", "stop"),
        (["ar-ol"], "-ye", "stop"),
        (["ld", "-olds"], "-year", "stop"),
        (["-years", "s.!"], "-year-olds.", "length"),
    ],
)
def test_stop_strings_cut_at_the_earliest_match(trained_api, trained_reference, stop, text, reason):
    prompt, options = " one two three" * 6, {"temperature": 0, "max_tokens": 5, "stop": stop}
    assert trained_reference.text(prompt, 5) == "-year-olds."
    choice = trained_api.choice(prompt, **options)
    assert (choice["text"], choice["finish_reason"]) == (text, reason)
    assert "".join(streamed(trained_api, prompt, **options)) == text


def test_a_prompt_can_be_scored_without_generating(api, reference):
    ids = reference.ids(PROMPT)
    choice = api.choice(PROMPT, echo=True, logprobs=10, max_tokens=0)
    assert choice["text"] == PROMPT
    assert prompt_logprobs(choice) == pytest.approx(reference.logprobs(ids), abs=1e-4)
    first, *tops = choice["logprobs"]["top_logprobs"]
    assert first is None
    for top, row in zip(tops, reference.distributions(ids)[:-1], strict=True):
        assert list(top.values())[:10] == pytest.approx(row.topk(10).values.tolist(), abs=1e-4)
    assert prompt_logprobs(api.choice("a", echo=True, logprobs=10, max_tokens=0)) == []


def test_the_context_can_be_filled_but_not_passed(api):
    body = {"prompt": long_prompt(2040), "ignore_eos": True}
    assert api.ask("/v1/completions", **body, max_tokens=8)["usage"]["total_tokens"] == 2048
    steps = api.engine_client.stats().steps
    reply = api.post("/v1/completions", {**body, "max_tokens": 9})
    assert reply.status_code == 400
    assert all(number in reply.text for number in ("2040", " 9 ", "2048"))
    assert api.engine_client.stats().steps == steps


def test_padding_rows_are_scored_but_never_sampled(api, reference):
    bias = dict.fromkeys(range(50258, 50400), 100)
    choice = api.choice(PROMPT, logit_bias=bias, logprobs=0, return_token_ids=True, seed=0)
    assert max(choice["token_ids"]) < 50258
    wanted = reference.logprobs(reference.ids(PROMPT) + choice["token_ids"])[4:]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(wanted, abs=1e-4)


def test_a_token_that_a_fine_tune_added_is_usable(api):
    assert api.ask("/tokenize", prompt=ADDED_TOKEN)["tokens"] == [50257]
    assert api.choice(PROMPT, logit_bias={50257: 100}, max_tokens=1)["text"] == ADDED_TOKEN


@pytest.mark.slow
def test_a_full_prompt_is_finite_in_float16(float16_api, reference):
    ids = long_prompt(2047)
    choice = float16_api.choice(ids, max_tokens=1, logprobs=0, return_token_ids=True, seed=0)
    wanted = reference.distributions(ids, last=1)[0, choice["token_ids"][0]].item()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx([wanted], abs=0.1)


def test_nan_logits_fail_only_their_own_request(api, reference):
    with ThreadPoolExecutor() as pool:
        options = {"temperature": 0, "max_tokens": 40, "ignore_eos": True}
        neighbours = [pool.submit(api.choice, PROMPT, **options) for _ in range(3)]
        whole = api.post("/v1/completions", {"prompt": [5, POISON]})
        stream = api.post("/v1/completions", {"prompt": [5, POISON], "stream": True})
    assert (whole.status_code, whole.json()["error"]["code"]) == (500, "generation_failed")
    assert "not finite" in (event_data(stream)[-1] if stream.ok else stream.text)
    wanted = reference.text(PROMPT, 40)
    assert [neighbour.result()["text"] for neighbour in neighbours] == [wanted] * 3


def test_more_scored_prompts_than_the_cache_holds_take_turns(cramped_api):
    """Each prompt takes two steps, and the cache holds two prompts."""
    prompts = [[token % 256 for token in long_prompt(127, start)] for start in (1, 2, 3, 1)]
    assert sum(map(len, prompts)) > cramped_api.engine_client.engine.info.settings.kv_cache_tokens
    reply = cramped_api.ask("/v1/completions", prompt=prompts, echo=True, logprobs=1, max_tokens=1)
    scores = [prompt_logprobs(choice) for choice in reply["choices"]]
    assert [len(row) for row in scores] == [127] * 4
    assert scores[3][:-1] == pytest.approx(scores[0][:-1], abs=1e-3)


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_frees_a_request_whether_queued_or_running(api, stream):
    stats, body = api.engine_client.stats, {**ENDLESS, "stream": stream}
    before = stats().generated_tokens
    with api.raw("/v1/completions", {**body, "n": 8}):
        wait_until(lambda: stats().generated_tokens > before)
        with api.raw("/generate", {**body, "text": "queued"}):
            wait_until(lambda: stats().waiting == 1)
        wait_until(lambda: stats().waiting == 0)
        assert stats().running == 1
    api.engine_client.wait_until_idle()
    assert stats().generated_tokens - before < ENDLESS["max_tokens"]


@pytest.mark.parametrize(
    ("data", "field"),
    [
        (b'{"prompt": [50400]}', "prompt"),
        (b'{"prompt": [-1]}', "prompt"),
        (b'{"prompt": "a\\ud800"}', "prompt"),
        (b'{"stop": "\\udc00"}', "stop"),
        (b'{"logit_bias": {"50400": 1}}', "logit_bias"),
        (b'{"logit_bias": {"5": NaN}}', "logit_bias"),
        (b'{"temperature": NaN}', "temperature"),
        (b'{"top_p": 1e999}', "top_p"),
        (b'{"max_tokens": -1}', "max_tokens"),
        (b'{"prompt": "a"', "body"),
        (b'{"prompt": "\xff"}', "body"),
        (b"", "body"),
        (b"[]", "body"),
        pytest.param(b"[" * 100000, "body", id="nested"),
        pytest.param(b'{"n": ' + b"9" * 5000 + b"}", "body", id="digits"),
    ],
)
def test_malformed_input_is_a_400_that_names_the_field(api, data, field):
    reply = api.post("/v1/completions", data=data)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
