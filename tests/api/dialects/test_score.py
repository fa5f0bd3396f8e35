import math

import pytest
import torch

CONTEXT = "The capital of France is"
END = 50256


def test_candidates_after_a_context_equal_transformers(trained_api, trained_reference):
    texts = [trained_reference.text(CONTEXT, 2), " Rome, of course"]
    results = trained_api.ask("/score", context=CONTEXT, text=texts)["results"]
    assert [result["is_greedy"] for result in results] == [True, False]
    for text, result in zip(texts, results, strict=True):
        ids = trained_reference.ids(text)
        wanted = trained_reference.logprobs(trained_reference.ids(CONTEXT) + ids)[-len(ids) :]
        assert "".join(result["tokens"]) == text
        assert result["token_logprobs"] == pytest.approx(wanted, abs=0.01)
        assert result["logprob"] == pytest.approx(sum(wanted), abs=0.02)
        assert result["perplexity"] == pytest.approx(math.exp(-sum(wanted) / len(ids)), rel=0.01)


def test_pairs_of_texts_or_of_token_ids_equal_transformers(api, reference):
    pairs = [(CONTEXT, " Paris"), ("One, two,", " three, four"), (CONTEXT, " Rome"), ("", "Hi")]
    contexts, texts = map(list, zip(*pairs, strict=True))
    results = api.ask("/score", context=contexts, text=texts)["results"]
    for (context, text), result in zip(pairs, results, strict=True):
        ids = reference.ids(text)
        wanted = reference.logprobs((reference.ids(context) or [END]) + ids, last=len(ids))
        assert "".join(result["tokens"]) == text
        assert result["token_logprobs"] == pytest.approx(wanted, abs=1e-3)
    contexts, texts = ([reference.ids(one) for one in column] for column in (contexts, texts))
    assert api.ask("/score", context=contexts, text=texts)["results"] == results
    assert api.ask("/score", context=contexts[1], text=texts[1])["results"] == [results[1]]


def test_a_text_beyond_the_window_is_scored_at_half_window_strides(api, reference):
    text = " ".join(map(str, range(1400)))
    ids = [END, *reference.ids(text)]
    assert 2048 < len(ids) < 3072
    long, short = api.ask("/score", text=[text, CONTEXT])["results"]
    assert len(long["tokens"]) == len(ids) - 1
    wanted = reference.logprobs(ids[-2048:], last=len(ids) - 2048)
    assert long["token_logprobs"][2047:] == pytest.approx(wanted, abs=1e-3)
    wanted = reference.logprobs([END, *reference.ids(CONTEXT)])
    assert short["token_logprobs"] == pytest.approx(wanted, abs=1e-3)


def test_a_context_beyond_the_window_keeps_its_end(api, reference):
    context = " ".join(map(str, range(1400)))
    (result,) = api.ask("/score", context=context, text=" a")["results"]
    wanted = reference.logprobs(reference.ids(context + " a")[-2048:], last=1)
    assert result["token_logprobs"] == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("choice", ["pirate", 0])
def test_a_soft_prompt_equals_inputs_embeds(api, reference, soft_prompt, choice):
    ids = reference.ids(CONTEXT + " Paris")
    with torch.no_grad():
        words = reference.model.transformer.wte(torch.tensor(ids))
        embeds = torch.cat([torch.from_numpy(soft_prompt), words])[None]
        rows = reference.model(inputs_embeds=embeds).logits[0].log_softmax(-1)
    (result,) = api.ask("/score", context=CONTEXT, text=" Paris", soft_prompt=choice)["results"]
    assert result["logprob"] == pytest.approx(rows[-2, ids[-1]].item(), abs=1e-3)
    new = api.choice(ids, soft_prompt=choice, max_tokens=1, temperature=0, return_token_ids=True)
    assert new["token_ids"] == [rows[-1].argmax().item()]


@pytest.mark.parametrize("option", [{"attention_window": 16}, {"prefix_lm": True}])
def test_attention_options_equal_a_masked_reference(api, reference, option):
    context = CONTEXT * 8
    ids = reference.ids(context)
    query, key = torch.arange(len(ids))[:, None], torch.arange(len(ids))
    sinks = api.engine_client.engine.info.settings.attention_sinks
    banded = (key <= query) & ((query - key < 16) | (key < sinks))
    visible = banded | ("prefix_lm" in option)
    row = reference.masked_distribution(ids, visible)
    table = api.choice(context, max_tokens=1, temperature=0, logprobs=0, **option)["logprobs"]
    assert table["token_logprobs"] == pytest.approx([row.max().item()], abs=1e-3)
    (result,) = api.ask("/score", context=context, text="a", **option)["results"]
    assert result["logprob"] == pytest.approx(row[64].item(), abs=1e-3)


@pytest.mark.parametrize(
    ("body", "start"),
    [
        ({}, "text: is required"),
        ({"text": []}, "text: must have 1 to 256"),
        ({"text": ["a", ""]}, "text: is empty, so there is nothing to score (at index 1)"),
        ({"text": [1.5]}, "text: must be a string, or a list of strings, of token ids or"),
        ({"text": ["a", "b"], "context": ["a"]}, "context: must have one for each of the 2"),
        ({"text": ["a", "b"], "context": [[1], [-1]]}, "context: token ids run from 0"),
        ({"text": "a", "context": "\ud800"}, "context: has a lone surrogate"),
        ({"text": "a", "temperature": 0.5}, "temperature: is not a supported field"),
        ({"text": " a" * 131073}, "text: has 131073 tokens"),
        (
            {"text": [" a" * (1100 + n) for n in range(256)], "context": " a" * 2048},
            "text: one call may ask for",
        ),
    ],
)
def test_refusals(api, body, start):
    reply = api.post("/score", body)
    assert reply.status_code == 400
    assert reply.json()["error"]["message"].startswith(start)
