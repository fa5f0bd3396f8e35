"""What a job writes, against transformers."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file

from serve_app.errors import GptjError
from tests.support.engines import reference

pytestmark = pytest.mark.slow

END = 50256


@pytest.fixture(scope="module")
def model(tiny_folder):
    return reference(tiny_folder)


@pytest.fixture(scope="module")
def tokenizer(tiny_folder):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(tiny_folder / "tokenizer.json"))


def generate(model, prompt, count, **options):
    tokens = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt)),
        max_new_tokens=count,
        suppress_tokens=list(range(END + 1, 50400)),
        pad_token_id=END,
        **options,
    )
    return tokens[:, len(prompt) :].tolist()


def test_rows_have_their_own_options_and_come_back_in_order(batch, model, tokenizer):
    rows = [
        {"id": "a", "prompt": " 007 "},
        {"token_ids": [11, 12, 13], "max_tokens": 2},
        {"id": 9, "prompt": [99999]},
        {"text": "too long", "max_tokens": 2047},
        {"text": "more than the cache holds", "max_tokens": 1500},
        {"text": ""},
    ]
    assert batch(rows, temperature=0, max_tokens=4) == 3
    first, second, *bad, last = batch.records()
    prompt = tokenizer.encode(" 007 ").ids
    (tokens,) = generate(model, prompt, 4)
    assert first == {
        "index": 0,
        "id": "a",
        "choice": 0,
        "text": tokenizer.decode(tokens),
        "token_ids": tokens,
        "finish_reason": "length",
        "prompt_tokens": len(prompt),
        "completion_tokens": 4,
    }
    assert [second["token_ids"]] == generate(model, [11, 12, 13], 2)
    assert [last["token_ids"]] == generate(model, [END], 4)
    assert [(r["index"], r["id"], r["line"]) for r in bad] == [
        (2, 9, 3),
        (3, None, 4),
        (4, None, 5),
    ]
    for record, cause in zip(bad, ["99999", "limit is 2048", "cache"], strict=True):
        assert cause in record["error"]


def test_only_trailing_end_tokens_of_an_array_are_padding(batch, model):
    np.save("in.npy", [[END, 5, END, 6, END, END], [1, 2, 3, 4, 5, 6], [-1] * 6])
    assert batch(input="in.npy", output="out.npy", temperature=0, max_tokens=3) == 1
    expected = generate(model, [END, 5, END, 6], 3) + generate(model, [1, 2, 3, 4, 5, 6], 3)
    assert np.load("out.npy").tolist() == [*expected, [-1] * 3]
    assert [record["line"] for record in batch.records("out.npy.errors.jsonl")] == [3]


def test_the_token_limit_keeps_the_end(batch, model):
    batch([[*range(3000)]], temperature=0, max_tokens=3, input_tokens_limit=2)
    assert [batch.records()[0]["token_ids"]] == generate(model, [2998, 2999], 3)


def test_beams(batch, model):
    batch([[7, 8]], output="out.parquet", num_beams=3, n=2, max_tokens=4, logprobs=2)
    table = pq.read_table("out.parquet").to_pydict()
    assert table["token_ids"] == generate(model, [7, 8], 4, num_beams=3, num_return_sequences=2)
    assert table["choice"] == [0, 1] and table["beam_score"][0] > table["beam_score"][1]
    best = model(torch.tensor([[7, 8]])).logits[0, -1].log_softmax(-1).max(-1)
    assert table["top_logprobs"][0][0][0] == {
        "token_id": best.indices.item(),
        "logprob": pytest.approx(best.values.item(), abs=1e-4),
    }


def test_logits_of_the_prompt_and_of_each_choice(batch, model):
    huge = {"prompt": [1], "n": 16, "max_tokens": 2000}
    assert batch([huge, [7, 8, 9]], logits=True, n=2, max_tokens=3) == 1
    failed, *choices = batch.records()
    assert "limit is 1 GiB" in failed["error"]
    saved = np.load("out.jsonl.logits/row_1.npz")
    for name, choice in zip(["generation_logits", "generation_logits_1"], choices, strict=True):
        expected = model(torch.tensor([[7, 8, 9, *choice["token_ids"]]])).logits[0]
        np.testing.assert_allclose(saved["prompt_logits"], expected[:3], atol=1e-3)
        np.testing.assert_allclose(saved[name], expected[2:-1], atol=1e-3)


def test_scores(batch, model):
    def perplexity(context, text):
        labels = torch.tensor([[-100] * len(context) + text])
        return math.exp(model(torch.tensor([context + text]), labels=labels).loss)

    rows = [[4, 5, 6], {"text": [4, 5], "context": [9, 8]}, [1, 2, 3, 4, 5], ""]
    assert batch(rows, score=True, input_tokens_limit=3) == 1
    *scored, empty = batch.records()
    expected = [([END], [4, 5, 6]), ([9, 8], [4, 5]), ([END], [3, 4, 5])]
    assert [record["perplexity"] for record in scored] == pytest.approx(
        [perplexity(*pair) for pair in expected], rel=1e-3
    )
    assert "nothing to score" in empty["error"]


def test_a_row_picks_its_soft_prompt(batch, model, tmp_path):
    np.save("task.npy", model.transformer.wte.weight[torch.tensor([[1, 2], [3, 4]])].numpy())
    rows = [{"prompt": [7], "soft_prompt": task} for task in (0, "task-1", None)]
    batch(rows, soft_prompts=[str(tmp_path / "task.npy")], temperature=0, max_tokens=3)
    expected = [generate(model, prompt, 3)[0] for prompt in ([1, 2, 7], [3, 4, 7], [7])]
    assert [record["token_ids"] for record in batch.records()] == expected


def test_one_text_without_an_output_is_printed(batch, model, tokenizer, capsys):
    batch(text="Hello", temperature=0, max_tokens=3)
    (tokens,) = generate(model, tokenizer.encode("Hello").ids, 3)
    assert capsys.readouterr().out == tokenizer.decode(tokens) + "\n"
    assert not list(Path().iterdir())


def test_validation_names_every_bad_row_and_runs_nothing(batch):
    assert batch(["fine", {}, [99999], "word " * 2048], validate_only=True) == 3
    assert [note.split(":")[0] for note in batch.notes[:-1]] == ["line 2", "line 3", "line 4"]
    assert not batch.computed and [path.name for path in Path().iterdir()] == ["in.jsonl"]


def test_validation_reads_every_tensor(batch, tiny_folder):
    shutil.copytree(tiny_folder, "model")
    tensors = load_file(tiny_folder / "model.safetensors")
    tensors["lm_head.bias"] = tensors["lm_head.bias"] * math.nan
    save_file(tensors, "model/model.safetensors")
    with pytest.raises(GptjError, match=r"lm_head\.bias"):
        batch(["fine"], model="model", validate_only=True)


@pytest.mark.parametrize("validate_only", [False, True])
def test_options_that_do_not_suit_the_model_stop_the_job(batch, validate_only):
    with pytest.raises(GptjError, match="soft_prompt: 'poems' is unknown"):
        batch(["fine"], soft_prompt="poems", validate_only=validate_only)
    assert [path.name for path in Path().iterdir()] == ["in.jsonl"]


def test_rows_are_shown_as_read(batch, capsys):
    assert batch([{"ID": 1, "Text": "007", "top_k": 2.0}, 7], show_rows=True) == 1
    good, bad = map(json.loads, capsys.readouterr().out.splitlines())
    assert good == {"index": 0, "id": 1, "prompt": "007", "top_k": 2}
    assert bad["line"] == 2
