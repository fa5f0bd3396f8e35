"""Jobs that embed and classify."""

import csv
import json
import sqlite3
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoTokenizer

from serve_app.errors import GptjError
from tests.support import heads
from tests.support.engines import STORY, reference

TEXTS = ["A cat", STORY, "007", "The river"]
ROWS = [{"text": text, "label": "mine"} for text in TEXTS]


@pytest.fixture(scope="module")
def ids(tiny_folder):
    return AutoTokenizer.from_pretrained(tiny_folder)(TEXTS).input_ids


@pytest.fixture(scope="module")
def vectors(tiny_folder, ids):
    return np.array([heads.weighted_mean(reference(tiny_folder).transformer, own) for own in ids])


def test_vectors_in_each_format_and_a_bad_row(batch, vectors):
    for output in ("out.jsonl", "out.parquet", "out.csv", "out.npy"):
        assert batch([*ROWS, {"text": ""}], output=output, embed=True) == 1
    table = list(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines()))
    for found in (
        [record["embedding"] for record in batch.records()[:4]],
        pq.read_table("out.parquet")["embedding"].to_pylist()[:4],
        [json.loads(row["embedding"]) for row in table[:4]],
        np.load("out.npy")[:4],
    ):
        np.testing.assert_allclose(found, vectors, atol=1e-4)
    assert np.load("out.npy").dtype == np.float32 and np.isnan(np.load("out.npy")[4]).all()
    assert batch.records()[4]["error"] == "input: is empty"


def test_it_resumes_but_not_as_another_kind_of_job(batch, vectors):
    with pytest.raises(KeyboardInterrupt):
        batch(ROWS, embed=True, stop_after=1)
    with pytest.raises(GptjError, match="changed: dimensions"):
        batch(embed=True, dimensions=3)
    batch(embed=True)
    assert batch.computed == [0, 1]
    np.testing.assert_allclose([one["embedding"] for one in batch.records()], vectors, atol=1e-4)

    with pytest.raises(KeyboardInterrupt):
        batch(output="old.jsonl", stop_after=1)
    journal = sqlite3.connect("old.jsonl.partial/journal.sqlite")
    with journal:  # As a release that could not embed began it.
        journal.execute("UPDATE facts SET value = json_remove(value, '$.embed', '$.classify')")
    journal.close()
    with pytest.raises(GptjError, match="changed: embed"):
        batch(output="old.jsonl", embed=True)


def test_labels_beside_the_inputs_own(batch, tiny_folder, tmp_path, ids):
    model = heads.classifier(tiny_folder, tmp_path / "model")
    probs = torch.cat([model(torch.tensor([own])).logits for own in ids]).softmax(1)
    job = {"model": "model", "classify": True}
    batch(ROWS, output="out.csv", keep=["label"], **job)
    batch(output="out.npy", **job)
    table = list(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines()))
    assert [row["label"] for row in table] == [heads.LABELS[n] for n in probs.argmax(1)]
    assert {row["input_label"] for row in table} == {"mine"} and "score" not in table[0]
    shares = [[float(row[f"probability_{label}"]) for label in heads.LABELS] for row in table]
    np.testing.assert_allclose([shares, np.load("out.npy")], [probs, probs], atol=1e-4)
    with pytest.raises(GptjError, match=r"has no LM head.*--classify"):
        batch(model="model")


def test_a_reward_models_scores(batch, tiny_folder, tmp_path, ids):
    reward = heads.reward_model(tiny_folder, tmp_path / "reward")
    batch(
        ROWS,
        output="out.parquet",
        model="reward",
        classify=True,
        reward_position="before_end_token",
    )
    table = pq.read_table("out.parquet")
    np.testing.assert_allclose(table["score"], list(map(reward, ids)), atol=1e-4)
    assert "label" not in table.column_names


def test_openais_batch_files_for_embeddings_and_responses(batch, vectors):
    rows = [
        {"custom_id": "a", "url": "/v1/embeddings", "body": {"model": "ada", "input": TEXTS}},
        {"custom_id": "b", "url": "/v1/responses", "body": {"input": "Hi", "max_output_tokens": 2}},
    ]
    assert batch(rows, openai_output=True, max_tokens=5, temperature=0) == 0
    embedded, answered = (record["response"]["body"] for record in batch.records())
    np.testing.assert_allclose([one["embedding"] for one in embedded["data"]], vectors, atol=1e-4)
    assert answered["usage"]["output_tokens"] == 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"embed": True, "score": True}, "--score cannot be combined with --embed"),
        ({"embed": True, "max_tokens": 3}, "max_tokens: does not apply to --embed"),
        ({"embed": True, "output": "out.xlsx"}, "too long for a cell"),
        ({"dimensions": 3}, "--dimensions is only for --embed"),
        ({"classify": True}, "has no head to classify with"),
    ],
)
def test_refusals(batch, flags, words):
    with pytest.raises(GptjError, match=words):
        batch(ROWS, **flags)
