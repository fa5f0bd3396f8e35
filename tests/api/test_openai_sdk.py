"""The unmodified OpenAI SDK on the completions route."""

import openai
import pytest

from tests.support.engines import reference_greedy, reference_logits

pytestmark = pytest.mark.slow

PROMPT = "The meaning of life is"


@pytest.fixture(scope="module")
def sdk(trained_api):
    with openai.OpenAI(base_url=f"{trained_api.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def model(sdk):
    (listed,) = sdk.models.list()
    assert sdk.models.retrieve(listed.id) == listed
    return listed.id


@pytest.fixture(scope="module")
def ids(trained_api):
    return trained_api.ask("/tokenize", prompt=PROMPT)["tokens"]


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
