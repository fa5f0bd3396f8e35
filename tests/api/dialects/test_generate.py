import pytest

from tests.support.http import serving

PROMPT = "The meaning of life is"


@pytest.mark.parametrize("path", ["/generate", "/generate/"])
def test_both_dialects_give_the_text_of_transformers(trained_api, trained_reference, path):
    wanted = PROMPT + trained_reference.text(PROMPT, 8)
    first = trained_api.ask(path, text=PROMPT, generate_tokens_limit=8, temperature=0, top_k=40.0)
    second = trained_api.ask(path, prompt=PROMPT, max_length=5 + 8, temperature=0)
    assert first == {"completion": wanted}
    assert second == {"output": wanted}


@pytest.mark.parametrize(
    ("key", "reply", "defaults"),
    [
        ("text", "completion", {"max_tokens": 100, "top_p": 0.7, "top_k": 0}),
        ("prompt", "output", {"max_tokens": 20 - 5, "top_p": 1.0, "top_k": 50}),
    ],
)
def test_each_dialect_has_its_own_defaults(api, key, reply, defaults):
    wanted = PROMPT + api.choice(PROMPT, seed=3, temperature=1.0, **defaults)["text"]
    assert api.ask("/generate", **{key: PROMPT}, seed=3, top_p=None) == {reply: wanted}


@pytest.mark.parametrize(("key", "reply"), [("text", "completion"), ("prompt", "output")])
def test_a_stream_adds_up_to_the_whole_reply(api, key, reply):
    body = {key: PROMPT, "seed": 1, "max_tokens": 12}
    pieces = [event[reply] for event in api.events("/generate", **body)]
    assert "".join(pieces) == api.ask("/generate", **body)[reply]


def test_max_length_counts_the_prompt_that_the_model_sees(api):
    new = api.choice(PROMPT, max_tokens=4, temperature=0, truncate_prompt_tokens=2)["text"]
    reply = api.ask(
        "/generate", prompt=PROMPT, max_length=6, temperature=0, truncate_prompt_tokens=2
    )
    assert reply == {"output": PROMPT + new}


def test_a_form_content_type_does_not_matter(api):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    reply = api.post("/generate", {"prompt": "a=b&c"}, headers=form)
    assert reply.json()["output"].startswith("a=b&c")


def test_bare_output_is_a_json_string_in_the_prompt_dialect_only(api):
    with serving(api.engine_client, bare_output=True) as bare:
        wanted = api.ask("/generate", prompt=PROMPT, seed=1)["output"]
        assert bare.ask("/generate", prompt=PROMPT, seed=1) == wanted
        assert bare.ask("/generate", text=PROMPT, max_tokens=0) == {"completion": PROMPT}


@pytest.mark.parametrize(
    ("body", "key", "start"),
    [
        ({}, "detail", "body: must have either text or prompt"),
        ({"text": "a", "prompt": "b"}, "detail", "body: must have either"),
        ({"text": 5}, "error", "text: "),
        ({"text": "\ud800"}, "error", "text: has a lone surrogate"),
        ({"text": " a" * 3000}, "error", "text: 3000 prompt tokens"),
        ({"text": "a", "generate_tokens_limit": -1}, "error", "generate_tokens_limit: "),
        ({"text": "a", "generate_tokens_limit": 2048}, "error", "generate_tokens_limit: 1 prompt"),
        ({"text": "a", "max_tokens": 2048}, "error", "max_tokens: 1 prompt"),
        ({"text": "a", "max_tokens": 1, "generate_tokens_limit": 1}, "error", "max_tokens: cannot"),
        ({"text": "a", "max_length": 9}, "error", "max_length: is not a supported field"),
        ({"text": "a", "top_k": 1.5}, "error", "top_k: "),
        ({"text": "a", "n": 2}, "error", "n: must be 1"),
        ({"text": "a", "logprobs": 1}, "error", "logprobs: "),
        ({"prompt": ["a"]}, "detail", "prompt: "),
        ({"prompt": " a" * 25, "max_length": 20}, "detail", "max_length: is 20, but it counts"),
        ({"prompt": "a", "max_length": 2049}, "detail", "max_length: 1 prompt tokens + 2048"),
        ({"prompt": "a", "stream": True, "num_beams": 2}, "detail", "stream: cannot be combined"),
    ],
)
def test_errors_have_the_shape_and_field_names_of_the_dialect(api, body, key, start):
    reply = api.post("/generate", body)
    assert reply.status_code == 400
    assert list(reply.json()) == [key]
    assert reply.json()[key].startswith(start)


def test_broken_json_is_reported_in_both_shapes(api):
    reply = api.post("/generate", data='{"text": ')
    assert reply.status_code == 400
    assert reply.json()["error"] == reply.json()["detail"]
    assert reply.json()["error"].startswith("body: is not valid JSON")


def test_a_default_length_that_leaves_no_room_counts_only_new_tokens(api, reference):
    prompt = " a" * 25
    reply = api.ask("/generate", prompt=prompt, temperature=0)
    assert reply["output"] == prompt + reference.text(prompt, 20)
