"""The unmodified OpenAI SDK, and the HTTP guards, through Ray Serve's proxy."""

import openai
import pytest

from tests.support.engines import reference_greedy, reference_logits
from tests.support.http import ENDLESS, Api, wait_until

pytestmark = pytest.mark.ray

PROMPT = "The meaning of life is"


@pytest.fixture(scope="module")
def sdk(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def model(sdk):
    (listed,) = sdk.models.list()
    assert sdk.models.retrieve(listed.id) == listed
    return listed.id


@pytest.fixture(scope="module")
def ids(server):
    return Api(server.url).ask("/tokenize", prompt=PROMPT)["tokens"]


def test_greedy_text_equals_transformers_streamed_or_not(sdk, model, ids, trained_folder):
    options = {"model": model, "prompt": PROMPT, "max_tokens": 12, "temperature": 0}
    whole = sdk.completions.create(**options, extra_body={"return_token_ids": True})
    assert whole.choices[0].token_ids == reference_greedy(trained_folder, ids, 12)
    assert (whole.model, whole.choices[0].finish_reason) == (model, "length")
    *chunks, last = sdk.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert last.usage.total_tokens == whole.usage.total_tokens == len(ids) + 12


def test_prompt_logprobs_equal_transformers(sdk, model, ids, trained_folder):
    reply = sdk.completions.create(model=model, prompt=[ids], max_tokens=0, echo=True, logprobs=2)
    first, *rest = reply.choices[0].logprobs.token_logprobs
    rows = reference_logits(trained_folder, ids).log_softmax(-1)
    assert first is None
    assert rest == pytest.approx(rows[range(len(ids) - 1), ids[1:]].tolist(), abs=0.01)


def test_every_standard_option_is_taken_and_a_seed_repeats(sdk, model):
    def texts():
        reply = sdk.completions.create(
            model=model,
            prompt=[PROMPT, "Hello"],
            n=2,
            best_of=3,
            seed=7,
            max_tokens=6,
            top_p=0.9,
            stop=["\n"],
            logit_bias={"0": -100},
            presence_penalty=0.5,
            frequency_penalty=0.5,
            user="someone",
        )
        return [choice.text for choice in reply.choices]

    first = texts()
    assert len(first) == 4
    assert texts() == first


@pytest.mark.parametrize("stream", [False, True])
def test_errors_are_the_sdks_own(sdk, model, stream):
    with pytest.raises(openai.NotFoundError):
        sdk.completions.create(model="gpt-4", prompt="a", stream=stream)
    with pytest.raises(openai.BadRequestError) as refusal:
        sdk.completions.create(model=model, prompt="a", max_tokens=2048, stream=stream)
    assert refusal.value.param == "max_tokens"


def test_the_reply_its_header_and_the_log_share_one_id(server, sdk, model):
    reply = sdk.completions.create(model=model, prompt="a", max_tokens=2, temperature=0)
    assert reply.id == f"cmpl-{reply._request_id}"
    wait_until(lambda: f"200 id={reply._request_id} prompt_tokens=1 " in server.log())


def test_a_client_that_gives_up_is_noticed(server, sdk, model):
    with pytest.raises(openai.APITimeoutError):
        sdk.completions.create(
            model=model,
            prompt="a",
            extra_body=ENDLESS,
            extra_headers={"X-Request-ID": "impatient"},
            timeout=2,
        )
    wait_until(lambda: "499 id=impatient" in server.log())


def test_a_large_chunked_body_is_413(server):
    reply = Api(server.url).post("/generate", data=(b" " * 2**16 for _ in range(65)))
    assert reply.status_code == 413


def test_the_page_and_the_docs_are_served(server):
    api = Api(server.url)
    assert "playground" in api.get("/").text
    assert "/v1/completions" in api.get("/openapi.json").json()["paths"]
    assert api.ask("/generate/", text="a", max_tokens=0) == {"completion": "a"}
