"""Templates, kept columns, labels, conversations and OpenAI's batch files."""

import csv
import datetime
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from serve_app import LLM, GptjError
from tests.support.constraints import SCHEMA, fits_schema
from tests.support.engines import reference

pytestmark = pytest.mark.slow

SHEET = [
    ["", "Review", "text", "seed", "Stars"],
    ["0", 'Fine, {Stars} "really"\n{{', "007", "x", "-1"],
    ["1", "=1+1 é", "", "y", "+5"],
]
TEMPLATE = r"{{{seed}}} {review}\nLabel:"
PROMPTS = ['{x} Fine, {Stars} "really"\n{{\nLabel:', "{y} =1+1 é\nLabel:"]
TALK = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def sheet(batch):
    with Path("in.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(SHEET)
    return lambda **flags: batch(**{"input": "in.csv", "template": TEMPLATE} | flags)


@pytest.fixture(scope="module")
def llm(tiny_folder):
    return LLM(tiny_folder, kv_cache_tokens=2048)


def table(name="out.csv"):
    with Path(name).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_a_cell_is_only_text_and_kept_columns_are_safe(sheet, llm):
    assert sheet(output="out.csv", keep_all=True, temperature=0) == 0
    rows = table()
    assert [row["text"] for row in rows] == [o.text for o in llm.generate(PROMPTS, temperature=0)]
    kept = [[row[name] for name in list(row)[-5:]] for row in rows]
    assert list(rows[0])[-5:] == ["column_1", "Review", "input_text", "seed", "Stars"]
    assert kept == [SHEET[1], ["1", "'=1+1 é", "", "y", "+5"]]


def test_labels_have_the_probabilities_of_transformers(sheet, batch, tiny_folder):
    from transformers import AutoTokenizer

    encode, labels = AutoTokenizer.from_pretrained(tiny_folder).encode, ["yes", "no", "not sure"]
    sheet(choice=labels, keep=["stars"])
    for prompt, record in zip(PROMPTS, batch.records(), strict=True):
        totals = []
        for label in labels:
            ids, start = torch.tensor(encode(f"{prompt} {label}")), len(encode(prompt))
            logprobs = reference(tiny_folder)(ids[None]).logits[0].log_softmax(1)[start - 1 : -1]
            totals.append(logprobs.gather(1, ids[start:, None]).sum())
        shares = torch.stack(totals).softmax(0)
        assert list(record["probabilities"].values()) == pytest.approx(shares.tolist(), rel=1e-3)
        assert record["text"] == labels[shares.argmax()]
        assert record["probability"] == record["probabilities"][record["text"]]
    sheet(choice=labels, output="out.csv", template=TEMPLATE + " ")
    assert [float(row["probability_no"]) for row in table()] == pytest.approx(
        [record["probabilities"]["no"] for record in batch.records()], rel=1e-3
    )
    sheet(output="plain.csv")
    assert list(table()[0])[:-4] == list(table("plain.csv")[0])


def test_a_label_does_not_get_the_share_of_a_longer_one(batch, trained_folder):
    batch(["I live in the city of"], model=str(trained_folder), choice=["New", "New York"])
    assert batch.records()[0]["text"] == "New York"


def test_a_regex_and_files_as_windows_saves_them(sheet, batch):
    Path("t.txt").write_text("{seed}\n{Stars}\n", "utf-16", newline="\r\n")
    Path("s.json").write_text(json.dumps(SCHEMA, indent=2, ensure_ascii=False), "utf-8-sig")
    sheet(template=None, template_file="t.txt", json_schema="s.json")
    assert [(fits_schema(r["text"]), r["prompt_tokens"]) for r in batch.records()] == [
        (True, 4)
    ] * 2
    sheet(regex="[a-c]{3}", output="short.jsonl")
    assert all(re.fullmatch("[a-c]{3}", r["text"]) for r in batch.records("short.jsonl"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"template": "{Reveiw}"}, "no column 'Reveiw'. It has .*'Review'"),
        ({"template": "{Review} {Rating}"}, "no column 'Rating'"),
        ({"template": '{Review} {"a": 1}'}, "write {{ or }}"),
        ({"template": "{Review} }"}, "at character 10"),
        ({"template": "none"}, "names no column"),
        ({"keep": ["Nope"]}, "no column 'Nope'"),
        ({"keep_all": True, "output": "out.npy"}, "kept columns need"),
        ({"choice": ["a", "a "]}, "different labels"),
        ({"choice": ["a", "b"], "regex": "a"}, "--choice cannot be combined with --regex"),
        ({"regex": "("}, "unclosed group"),
        ({"json_schema": "absent.json"}, "cannot be read"),
        ({"json_schema": "in.csv"}, "is not valid JSON"),
    ],
)
def test_mistakes_are_named_before_any_model_loads(sheet, flags, words):
    with pytest.raises(GptjError, match=words):
        sheet(model="no/such-model", **flags)


def test_json_and_parquet_keep_their_types_and_a_bad_row_its_cells(batch):
    rows = [{"q": 1.5, "error": [1], "n": 2}, {"error": None}, {"q": None, "error": "\ud800"}]
    assert batch(rows, template="{q}", keep=["error", "n"]) == 2
    assert [(r["input_error"], r.get("n")) for r in batch.records()] == [
        ([1], 2),
        (None, None),
        ("?", None),
    ]
    with pytest.raises(GptjError, match="no column 'm'"):
        batch(rows, template="{q}", keep=["m"], overwrite=True)
    columns = {"q": ["a", None], "count": [1, None], "day": [datetime.date(2024, 1, 2)] * 2}
    pq.write_table(pa.table(columns), "in.parquet")
    batch(
        input="in.parquet", output="out.parquet", template="<{q}>", keep_all=True, choice=["a", "b"]
    )
    found = pq.read_table("out.parquet").to_pydict()
    assert [found[name] for name in columns] == [["a", None], [1, None], ["2024-01-02"] * 2]
    assert len(found["probability_b"]) == 2


def test_rows_with_messages(batch, llm):
    rows = [{"messages": TALK}, {"messages": "Hi"}, {"prompt": "a", "messages": "other data"}]
    assert batch(rows, temperature=0) == 1
    chat, bad, plain = batch.records()
    assert chat["text"] == llm.generate("User: Hi\nAssistant:", temperature=0)[0].text.strip()
    assert "messages: must be a list" in bad["error"] and plain["prompt_tokens"] == 1


def test_openais_batch_files(batch, llm):
    from openai.types import Completion
    from openai.types.chat import ChatCompletion

    def call(name, url, **body):
        return {
            "custom_id": name,
            "method": "POST",
            "url": url,
            "body": {"model": "gpt-4o", **body},
        }

    rows = [
        call("a", "/v1/chat/completions", messages=TALK, max_completion_tokens=3, logprobs=True),
        call("b", "/v1/completions", prompt="Hi", n=2, stream=True),
        call("c", "/v1/completions", top_p=2),
        call("d", "/v1/moderations"),
    ]
    assert batch(rows, temperature=0, validate_only=True) == 2
    assert batch(rows, temperature=0, openai_output=True) == 2
    a, b, c, d = answers = batch.records()
    assert [answer["custom_id"] for answer in answers] == list("abcd")
    said = ChatCompletion(**a["response"]["body"]).choices[0].message.content
    assert said == llm.generate("User: Hi\nAssistant:", temperature=0, max_tokens=3)[0].text.strip()
    texts = [choice.text for choice in Completion(**b["response"]["body"]).choices]
    assert texts == [llm.generate("Hi", temperature=0)[0].text] * 2
    assert (c["response"]["status_code"], c["error"], d["response"]) == (400, None, None)
    assert "url: must be" in d["error"]["message"]

    batch(temperature=0, output="plain.jsonl")
    found = [(record["id"], record.get("text")) for record in batch.records("plain.jsonl")]
    assert found == [("a", said), ("b", texts[0]), ("b", texts[1]), ("c", None), ("d", None)]
