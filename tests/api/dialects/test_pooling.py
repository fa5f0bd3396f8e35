"""/v1/embeddings and /classify, through the clients that call them."""

from types import SimpleNamespace

import numpy as np
import openai
import pytest
import tiktoken
import torch
from langchain_openai import OpenAIEmbeddings

from serve_app import Client
from tests.support import heads
from tests.support.engines import STORY, load_engine
from tests.support.http import POISON, LocalEngineClient, serving

pytestmark = pytest.mark.slow

EMBEDDINGS = "/v1/embeddings"
TEXTS = ["A cat", STORY]
OWN_IDS = {"check_token_ids": False}


@pytest.fixture
def wanted(reference):
    return [heads.weighted_mean(reference.model.transformer, reference.ids(t)) for t in TEXTS]


@pytest.fixture
def connection(api, tiny_folder):
    return {"base_url": f"{api.url}/v1", "api_key": "none", "model": tiny_folder.name}


def test_the_openai_sdk_with_texts_and_ids_in_both_encodings(connection, reference, wanted):
    model = connection.pop("model")
    ids = list(map(reference.ids, TEXTS))
    own = {"extra_body": OWN_IDS}
    with openai.OpenAI(**connection, max_retries=0) as client:
        for inputs, more in [(TEXTS, {}), (ids, {"encoding_format": "float", **own})]:
            reply = client.embeddings.create(model=model, input=inputs, user="me", **more)
            np.testing.assert_allclose([one.embedding for one in reply.data], wanted, atol=1e-4)
            assert [one.index for one in reply.data] == [0, 1]
            assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
        for one in (TEXTS[0], ids[0]):
            (short,) = client.embeddings.create(model=model, input=one, dimensions=8, **own).data
            start = wanted[0][:8]
            np.testing.assert_allclose(short.embedding, start / np.linalg.norm(start), atol=1e-4)


def test_langchain_is_answered_or_told_how_to_send_text(
    connection, wanted, trained_reference, monkeypatch
):
    embeddings = OpenAIEmbeddings(**connection, check_embedding_ctx_length=False)
    np.testing.assert_allclose(embeddings.embed_documents(TEXTS * 600), wanted * 600, atol=1e-4)
    np.testing.assert_allclose(embeddings.embed_query(STORY), wanted[1], atol=1e-4)
    # Pythia's ids stand in for tiktoken's, which it would download. All of them are in range.
    other = SimpleNamespace(encode_ordinary=trained_reference.ids)
    monkeypatch.setattr(tiktoken, "encoding_for_model", lambda _: other)
    for texts in (TEXTS, ["A cat"], ["a"]):
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            OpenAIEmbeddings(**connection).embed_documents(texts)


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 5}, slice(5)),
        ({"truncate_prompt_tokens": 5, "truncation_side": "left"}, slice(-5, None)),
        ({"truncate_prompt_tokens": -1, "truncation_side": "right"}, slice(2048)),
        ({"truncate": True, "truncation_side": "left"}, slice(-2048, None)),
    ],
    ids=str,
)
def test_truncation_is_vllms(api, reference, fields, kept):
    text = " a" * 2048 + STORY
    found = api.ask(EMBEDDINGS, input=text, **fields)
    wanted = api.ask(EMBEDDINGS, input=reference.ids(text)[kept], **OWN_IDS)
    assert found["usage"] == wanted["usage"]
    np.testing.assert_allclose(*(one["data"][0]["embedding"] for one in (found, wanted)), atol=1e-5)


def test_our_client(api, wanted):
    with Client(api.url) as client:
        np.testing.assert_allclose(client.embed(TEXTS), wanted, atol=1e-4)
        assert client.embed(list(range(40)), dimensions=3).shape == (1, 3)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"input": []}, "input: must have 1 to 2048 items"),
        ({"input": ["a", ""]}, "input: is empty (at index 1)"),
        ({"input": " a" * 2049}, "more than this model's 2048 tokens"),
        ({"input": [[5, 100257]]}, "may be another tokenizer's"),
        ({"input": [5]}, "set check_token_ids to false"),
        ({"input": [[5, 100257]], **OWN_IDS}, "token ids run from 0"),
        ({"input": [[-1]], **OWN_IDS}, "token ids run from 0"),
        ({"input": "\ud800"}, "lone surrogate"),
        ({"input": {}}, "input: must be a string"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens: must be -1 or at least 1"),
        ({"input": " a" * 2049, "truncate_prompt_tokens": 3000}, "this model's 2048 tokens"),
        ({"dimensions": 65}, "dimensions: must be at most 64"),
        ({"encoding_format": "int8"}, "encoding_format: must be"),
        ({"temperature": 0.5}, "temperature: is not a supported field"),
    ],
)
def test_refusals(api, body, words):
    reply = api.post(EMBEDDINGS, {"input": "a"} | body)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_a_nan_is_an_error_and_not_a_vector(api):
    reply = api.post(EMBEDDINGS, {"input": [1, POISON], **OWN_IDS})
    assert (reply.status_code, reply.json()["error"]["code"]) == (500, "generation_failed")


def test_a_classifier_classifies_and_tells_every_other_route_what_it_can_do(
    api, tiny_folder, reference, tmp_path
):
    model = heads.classifier(tiny_folder, tmp_path)
    engine_client = LocalEngineClient(load_engine(tmp_path, kv_cache_tokens=1024))
    with serving(engine_client) as server, Client(server.url) as client:
        reply = server.ask("/classify", input=TEXTS)
        assert [one.probs for one in client.classify(TEXTS)] == [d["probs"] for d in reply["data"]]
        cut = server.ask("/classify", input="A cat sat down", truncate_prompt_tokens=2)
        assert cut["data"][0]["probs"] == pytest.approx(reply["data"][0]["probs"], abs=1e-5)
        for path, body in {
            "/v1/completions": {},
            "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
            "/v1/responses": {"input": "Hi"},
            "/score": {"text": "Hi"},
            "/generate": {"text": "Hi"},
            "/generate_stream": {"inputs": "Hi"},
            "/api/v1/generate": {"prompt": "Hi"},
        }.items():
            refusal = server.post(path, body)
            assert refusal.status_code in (400, 422) and "It can classify" in refusal.text
    engine_client.thread.close()
    for index, (text, item) in enumerate(zip(TEXTS, reply["data"], strict=True)):
        probs = model(torch.tensor([reference.ids(text)])).logits[0].softmax(0)
        np.testing.assert_allclose(item["probs"], probs, atol=1e-4)
        assert (item["index"], item["num_classes"]) == (index, 3)
        assert item["label"] == reply["labels"][probs.argmax()] == heads.LABELS[probs.argmax()]
    refusal = api.post("/classify", {"input": "Hi"})
    assert refusal.status_code == 400 and "It can generate" in refusal.text
