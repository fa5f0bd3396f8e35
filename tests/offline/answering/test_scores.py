from pathlib import Path

import pytest

from serve_app.errors import GptjError
from tests.support.hooks import hooked_logprobs

pytestmark = pytest.mark.slow


@pytest.fixture
def job_model(narrow_folder):
    return narrow_folder


def ids(text):
    """The narrow model's tokens for printable ASCII with no spaces."""
    return [ord(letter) - ord("!") for letter in text]


def wanted(folder, context, continuation, interventions=()):
    logprobs = hooked_logprobs(folder, ids(context), ids(continuation), interventions)
    return pytest.approx(logprobs, abs=1e-4)


def test_one_token_answers_of_a_context_are_read_from_one_row(batch, job_model, engines):
    def tokens_read():
        return sum(engine.stats().prompt_tokens for engine in engines.values())

    before = tokens_read()
    assert batch([{"context": "Pick:", "continuation": one} for one in "AB"], score=True) == 0
    assert tokens_read() - before == len("Pick:")
    found = [record["token_logprobs"] for record in batch.records()]
    assert found == [wanted(job_model, "Pick:", one) for one in "AB"]


def test_rows_of_one_context_keep_their_own_options_and_errors(batch, job_model):
    vector = [1.0, -2.0] * 16
    pair = {"context": "Pick:", "continuation": "A"}
    rows = [pair, pair | {"interventions": [{"layer": 1, "add": vector}]}]
    rows += [pair | {"continuation": []}, pair | {"continuation": "Bee"}]
    rows += [pair | {"interventions": [{"layer": 9, "add": vector}]}, pair | {"prompt": "Pick"}]
    assert batch(rows, score=True) == 3
    plain, steered, empty, longer, too_deep, unclear = batch.records()
    assert plain["token_logprobs"] == wanted(job_model, "Pick:", "A")
    assert steered["token_logprobs"] == wanted(job_model, "Pick:", "A", rows[1]["interventions"])
    assert longer["token_logprobs"] == wanted(job_model, "Pick:", "Bee")
    assert "is empty" in empty["error"]
    assert "a layer must be from 0 to 2, not 9" in too_deep["error"]
    assert "--continuation-field continuation" in unclear["error"]


@pytest.mark.parametrize(
    ("header", "flags", "context"),
    [
        ("Context;Continuation", {}, "2+2="),
        ("Context;Answer", {"continuation_field": "answer"}, "2+2="),
        ("prompt;text", {"continuation_field": "text"}, "2+2="),
        ("Sum;Answer", {"continuation_field": "Answer", "prompt_field": "Sum"}, "2+2="),
        ("Sum;Answer", {"continuation_field": "Answer", "template": "Q:{Sum}"}, "Q:2+2="),
    ],
)
def test_pairs_from_a_tables_columns(batch, job_model, header, flags, context):
    Path("in.csv").write_text(f"{header}\n2+2=;4\n2+2=;04\n2+2=;\n")
    assert batch(input="in.csv", score=True, **flags) == 1
    *scored, blank = batch.records()
    found = [record["token_logprobs"] for record in scored]
    assert found == [wanted(job_model, context, answer) for answer in ("4", "04")]
    assert "is missing" in blank["error"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"continuation_field": "b"}, "--continuation-field is only for --score"),
        ({"score": True, "continuation_field": "c"}, "has no column 'c'"),
        ({"score": True, "continuation_field": "b", "template": "{b}"}, "also in the prompt"),
    ],
)
def test_a_continuation_field_that_cannot_be_used(batch, flags, words):
    with pytest.raises(GptjError, match=words):
        batch([{"prompt": "a", "b": "b"}], **flags)
