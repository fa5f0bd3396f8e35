"""Which requests score a text or a label, and that their results are transformers'."""

import pytest
import torch

from serve_app.errors import RequestError
from serve_app.interface.arguments import model_call
from serve_app.protocol.calls.plan import Plan
from serve_app.protocol.label_scoring import Labels
from serve_app.protocol.options import Options
from serve_app.protocol.scoring import scoring_requests, total_score
from tests.support.engines import load_engine, random_ids, run_together
from tests.support.hooks import hooked_logprobs, random_vectors

CONTEXT = 256
TOKENS = [token % 256 for token in random_ids(600)]
NUDGE = {"layer": 1, "add": random_vectors(32)}


@pytest.fixture(scope="module")
def engine(narrow_folder):
    return load_engine(narrow_folder, dtype="float32", kv_cache_tokens=2048)


def planned(engine, texts, **options):
    return list(Plan(engine.processor, model_call("score", texts, options)).requests())


def test_texts_that_differ_in_their_last_token_are_one_request(engine):
    texts = [[1], [1], [2], [1, 2], [1], [1, 3]]
    found = planned(engine, texts, context=[[7, 8], [9], [7, 8], [7, 8], [7, 8], [7, 8]])
    assert [(one.prompt, one.score_from, one.answers) for one in found] == [
        ((7, 8), 2, (1, 2)),
        ((7, 8, 1), 2, (2, 3)),
        ((9,), 1, (1,)),
    ]


def test_only_texts_with_the_same_interventions_share_a_request(engine):
    each = [[NUDGE], [NUDGE | {"scale": 2}], [dict(NUDGE)], []]
    found = planned(engine, [[1], [2], [3], [4]], context="a", interventions=each)
    assert [one.answers for one in found] == [(1, 3), (2,), (4,)]


def test_each_distinct_context_is_tokenised_once(engine, monkeypatch):
    tokenizer, read = engine.processor.tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text: read.append(text) or encode(text))
    planned(engine, [[1]] * 4, context=["one", "two", "".join("one"), "two"])
    assert list(filter(None, read)) == ["one", "two"]


@pytest.mark.parametrize(
    ("given", "length", "windows"),
    [
        (100, CONTEXT + 1, [(0, 100, 257)]),
        (CONTEXT, CONTEXT + 1, [(0, 256, 257)]),
        (100, CONTEXT + 2, [(0, 100, 256), (2, 256, 258)]),
        (400, 401, [(145, 400, 401)]),
        (1, 500, [(0, 1, 256), (128, 256, 384), (244, 384, 500)]),
    ],
)
def test_windows(engine, narrow_folder, given, length, windows):
    """Each window has its first token, its first scored token, and its end."""
    requests = scoring_requests(engine.processor, TOKENS[given:length], TOKENS[:given])
    outputs = {one.request_id: one for [one] in run_together(engine, requests)}
    wanted = [
        logprob
        for first, start, end in windows
        for logprob in hooked_logprobs(narrow_folder, TOKENS[first:start], TOKENS[start:end])
    ]
    found = total_score(engine.processor, requests, outputs).token_logprobs
    assert found == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(
    ("context", "change", "words"),
    [
        (TOKENS[: CONTEXT + 1], NUDGE, "at most 257 tokens together"),
        (TOKENS, NUDGE, "several windows"),
        ([1, 2], NUDGE | {"positions": [-1]}, "position 2 is the text's last token"),
        ([1, 2], NUDGE | {"positions": [3]}, "positions run from -3 to 2"),
    ],
)
def test_interventions_that_a_score_cannot_honour(engine, context, change, words):
    with pytest.raises(RequestError, match=f"^interventions: .*{words}"):
        planned(engine, [5], context=context, interventions=[change])


@pytest.mark.parametrize("interventions", [None, [NUDGE]])
def test_labels_that_differ_in_their_last_token_are_one_request(
    engine, narrow_folder, interventions
):
    names, options = (" b", " cd", " a"), Options(temperature=0, interventions=interventions)
    labels = Labels(engine.processor, names)
    requests = labels.requests("Pick:", options)
    assert [len(request.answers) for request in requests] == [2, 1]
    [record] = labels.records(requests, [one for [one] in run_together(engine, requests)], options)
    encode = engine.processor.tokenizer.encode
    logprobs = [
        sum(hooked_logprobs(narrow_folder, encode("Pick:"), encode(name), interventions or ()))
        for name in names
    ]
    wanted = dict(zip(names, torch.tensor(logprobs).softmax(0).tolist(), strict=True))
    assert record["probabilities"] == pytest.approx(wanted, rel=1e-3)
