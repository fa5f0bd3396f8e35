"""`gptj eval` and the report of `gptj convert`, against figures worked out with transformers."""

import json
import math
import re
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from serve_app.evaluation import rounding_loss, run
from tests.support import heads
from tests.support.adapters import save_adapter
from tests.support.commands import gptj, one_line
from tests.support.engines import STORY, reference
from tests.support.models import random_gptj

pytestmark = pytest.mark.slow

SENTENCES = STORY.strip().split(". ")
SMALL_CACHE = ("--kv-cache-tokens", 2048)
TEXTS = [*SENTENCES, "Rain", STORY]


@pytest.fixture(autouse=True)
def texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows([{"text": text} for text in TEXTS])


@pytest.fixture(scope="module")
def folder(narrow_folder, tmp_path_factory):
    """A small model with a token for each byte, which loads far sooner than GPT-2's tokenizer."""
    path = tmp_path_factory.mktemp("model")
    shape = {"vocab_size": 257, "n_embd": 64, "n_layer": 2, "n_head": 2, "rotary_dim": 16}
    model = random_gptj(**shape, bos_token_id=256, eos_token_id=256)
    model.lm_head.weight.data *= 3  # So sharp a head gives int8 a KL that four decimals show.
    model.save_pretrained(path)
    shutil.copy(narrow_folder / "tokenizer.json", path)
    return path


def write_rows(rows):
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def distributions(model, folder, texts=TEXTS):
    """Each token's, after the end token that starts a document, and the tokens themselves."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = [torch.tensor([tokenizer.eos_token_id, *tokenizer.encode(text)]) for text in texts]
    rows = torch.cat([model(own[None, :-1]).logits[0] for own in ids])
    return rows.double().log_softmax(1), torch.cat([own[1:] for own in ids])


def perplexity(rows, tokens):
    return float(torch.nn.functional.nll_loss(rows, tokens).exp())


def evaluated(capsys, *arguments):
    ran = gptj(capsys, "eval", "in.jsonl", *arguments, "--json", *SMALL_CACHE)
    assert ran.code == 0, ran.err
    return json.loads(ran.out)["models"]


def test_perplexity_kl_and_agreement_are_those_of_transformers_and_peft(
    folder, capsys, monkeypatch
):
    tuned = save_adapter(reference(folder), "lora", size=0.02, target_modules=["fc_out"])
    base, tokens = distributions(reference(folder), folder)
    other, _ = distributions(tuned, folder)
    engines = []

    def build_alone(*arguments, build=run.build_engine):
        assert not any(engine() for engine in engines)
        engines.append(weakref.ref(built := build(*arguments)))
        return built

    monkeypatch.setattr(run, "build_engine", build_alone)
    models = [folder, "lora", f"{folder},adapters=lora", folder]
    first, *adapted, same = evaluated(capsys, *models, "--kl-tokens", 100)
    assert len(engines) == 4 and (first["tokens"], first["kl"]) == (len(tokens), None)
    estimate = first["perplexity"]
    assert estimate["value"] == pytest.approx(perplexity(base, tokens), rel=1e-3)
    assert estimate["low"] < estimate["value"] < estimate["high"]
    kl = float((base.exp() * (base - other)).sum(1)[:100].mean())
    for found in adapted:
        assert found["perplexity"]["value"] == pytest.approx(perplexity(other, tokens), rel=1e-3)
        ratio = perplexity(other, tokens) / perplexity(base, tokens)
        assert found["perplexity_ratio"]["value"] == pytest.approx(ratio, rel=1e-3)
        assert (found["kl"], found["kl_tokens"]) == (pytest.approx(kl, rel=1e-2), 100)
        agreement = (base.argmax(1) == other.argmax(1)).float().mean().item()
        assert found["top_token_agreement"] == pytest.approx(agreement, abs=0.01)
    assert (same["kl"], same["top_token_agreement"]) == (0, 1)


def written_rows():
    return list(map(json.loads, Path("rows.jsonl").read_text().splitlines()))


def test_bits_per_byte_and_each_rows_result_with_two_tokenizers(folder, tiny_folder, capsys):
    texts = [SENTENCES[0], "Très bon ☕", "Rain"]
    write_rows([{"id": f"r{n}", "text": text} for n, text in enumerate(texts)])
    found = evaluated(capsys, folder, tiny_folder, folder, "--output", "rows.jsonl")
    rows = written_rows()
    assert [model["kl"] for model in found] == [None, None, 0] and len(rows) == 9
    for model, source in zip(found, [folder, tiny_folder], strict=False):
        bits = 0
        for line, text in enumerate(texts, 1):
            logprobs, tokens = distributions(reference(source), source, [text])
            logprob = float(logprobs.gather(1, tokens[:, None]).sum())
            bits -= logprob / math.log(2)
            wanted = {"line": line, "logprob": logprob}
            wanted |= {"tokens": len(tokens), "bytes": len(text.encode())}
            wanted["perplexity"] = perplexity(logprobs, tokens)
            wanted["bits_per_byte"] = -logprob / math.log(2) / wanted["bytes"]
            row = rows.pop(0)
            assert (row.pop("model"), row.pop("id")) == (str(source), f"r{line - 1}")
            assert row == pytest.approx(wanted, rel=1e-3)
        assert model["bits_per_byte"] == pytest.approx(bits / len("".join(texts).encode()), 1e-4)


def test_a_text_beyond_the_context_chats_and_bad_rows(narrow_folder, capsys):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    write_rows(
        [{"text": STORY * 2}, {"messages": chat}, {"text": 7}, {"text": "b", "context": "a"}]
    )
    ran = gptj(capsys, "eval", "in.jsonl", narrow_folder, f"{narrow_folder},quantize=int8")
    tokens = len(STORY * 2 + "User: Hi\nAssistant: Yes\n" + "b")
    assert ran.code == 3 and "line 3: text: must be text" in ran.err
    assert f"3 rows, {tokens} tokens, 1 bad rows left out" in ran.out
    assert re.search(r"quantize=int8 +[\d.]+ .*% .* 0\.00\d\d +\d+\.\d%", ran.out)


def test_accuracy_and_confusion_of_a_language_model_and_a_classifier(tiny_folder, tmp_path, capsys):
    classifier = heads.classifier(tiny_folder, tmp_path / "classifier")
    encode = AutoTokenizer.from_pretrained(tiny_folder).encode
    truths = heads.LABELS * 2
    write_rows([{"Review": t, "Stars": truth} for t, truth in zip(TEXTS, truths, strict=True)])
    flags = ["--label-column", "Stars", "--template", "{Review}\\nIt is"]
    found = evaluated(capsys, tiny_folder, "classifier", *flags, "--output", "rows.jsonl")
    prompts = [torch.tensor([encode(f"{text}\nIt is")]) for text in TEXTS]
    words = [encode(f" {label}")[0] for label in heads.LABELS]
    scores = [
        [reference(tiny_folder)(ids).logits[0, -1, words] for ids in prompts],
        [classifier(ids).logits[0] for ids in prompts],
    ]
    for model, own in zip(found, scores, strict=True):
        pairs = [(t, heads.LABELS[s.argmax()]) for t, s in zip(truths, own, strict=True)]
        rows = [row for row in written_rows() if row["model"] == model["name"]]
        assert [(row["label"], row["predicted"]) for row in rows] == pairs
        assert model["accuracy"]["value"] == sum(a == b for a, b in pairs) / 6
        for truth, row in model["accuracy"]["confusion"].items():
            assert row == {label: pairs.count((truth, label)) for label in heads.LABELS}
    assert "perplexity" in found[0] and "perplexity" not in found[1]
    shown = gptj(capsys, "eval", "in.jsonl", "classifier", *flags).out
    assert re.search(r"\n +bad +fair +good\nbad +\d +\d +\d\n", shown)


LABELLED = ["--label-column", "Stars", "--template", "{Review}"]


def write_labels(truths):
    write_rows([{"Review": text, "Stars": own} for text, own in zip(TEXTS, truths, strict=False)])


@pytest.mark.parametrize(
    "other", ["Très bon", "très  bon", "très bon.", "tre\u0300s bon", "très_bon"]
)
def test_two_spellings_of_a_label_are_not_two_classes(folder, capsys, other):
    write_labels(["très bon", "bad", other])
    ran = gptj(capsys, "eval", "in.jsonl", folder, *LABELLED, *SMALL_CACHE)
    assert ran.code == 1 and re.search("line 3: .* only in how it is written", ran.err)


def test_numbers_and_listed_labels_are_taken_as_written(folder, capsys):
    for labels, listed in [(["-1", "1", "1.5", "15"], False), (["A", "A-"], True)]:
        write_labels(labels)
        choices = [f"--choice={label}" for label in labels if listed]
        (found,) = evaluated(capsys, folder, *LABELLED, *choices)
        assert list(found["accuracy"]["confusion"]) == labels


def test_a_column_is_a_classifiers_names_or_numbers_as_a_whole(folder, tmp_path, capsys):
    heads.classifier(folder, tmp_path / "stars", labels=["1", "2", "3"])

    def rows_of_each_label(truths, *flags):
        write_labels(truths)
        (found,) = evaluated(capsys, "stars", *LABELLED, *flags)
        return [sum(row.values()) for row in found["accuracy"]["confusion"].values()]

    assert rows_of_each_label([0, 1, 1, 2, 2, 2]) == [1, 2, 3]
    assert rows_of_each_label([1, 2, 2, 3, 3, 3]) == [1, 2, 3]
    assert rows_of_each_label([1, 2, 2], "--choice=1", "--choice=2") == [1, 2, 0]
    for truths, words in [([1, 2], "or their numbers"), ([3, 0], "line 2 has a label's number")]:
        write_labels(truths)
        ran = gptj(capsys, "eval", "in.jsonl", "stars", *LABELLED, *SMALL_CACHE)
        assert ran.code == 1 and words in ran.err


def test_a_column_is_the_context_only_when_a_flag_says_so(folder, capsys):
    Path("in.csv").write_text("text,context,temperature\nbc,a,18\n")
    refused = gptj(capsys, "eval", "in.csv", folder)
    assert refused.code == 1 and refused.err.endswith("For data, add --data-column context\n")
    for flag, text in [("--option-column", "abc"), ("--data-column", "<|endoftext|>bc")]:
        ran = gptj(capsys, "eval", "in.csv", folder, flag, "context", "--json", *SMALL_CACHE)
        ids = torch.tensor([AutoTokenizer.from_pretrained(folder).encode(text)])
        wanted = reference(folder)(ids, labels=ids).loss.exp().item()
        (found,) = json.loads(ran.out)["models"]
        assert found["perplexity"]["value"] == pytest.approx(wanted, rel=1e-3)


def test_each_mistake_gets_one_line_before_any_model_loads(folder, tiny_folder, capsys):
    Path("empty.csv").touch()
    Path("ids.jsonl").write_text("[1, 300]\n")
    for arguments, words in [
        (["empty.csv", folder], "empty.csv has no prompts"),
        (["ids.jsonl", tiny_folder, folder], "line 1 has token ids or messages"),
        (["in.jsonl"], "give a file and a model"),
        (["in.jsonl", folder, "--num-fewshot", 0], "--num-fewshot needs --tasks"),
        (["in.jsonl", folder, "--output", "rows.csv"], "ends in .jsonl"),
        (["in.jsonl", folder, "--output", "ids.jsonl"], "already exists; --overwrite"),
        (["in.jsonl", folder, "--output", "in.jsonl", "--overwrite"], "is the input"),
        (["in.jsonl", folder, "--output", "no/rows.jsonl"], "cannot write no/rows.jsonl"),
        (["in.jsonl", "./nowhere", "--output", "ids.jsonl", "--overwrite"], "does not exist"),
        (["in.jsonl", folder, "./nowhere"], "does not exist"),
        (["in.jsonl", f"{folder},quantise=int8"], "did you mean quantize?"),
        (["in.jsonl", folder, "--label-column", "x"], "has no column 'x'"),
    ]:
        assert words in one_line(gptj(capsys, "eval", *arguments))
    assert Path("ids.jsonl").read_text() == "[1, 300]\n" and not list(Path().glob("*.partial"))


def test_convert_reports_what_eval_finds_on_the_same_text(folder, capsys):
    passages = rounding_loss._PASSAGES.read_text().split("\n\n")
    ran = gptj(capsys, "convert", folder, "small", "--quantize", "int8")
    before, after, kl = re.search(r"from ([\d.]+) to ([\d.]+):.* KL is ([\d.]+),", ran.out).groups()
    wanted = perplexity(*distributions(reference(folder), folder, passages))
    assert float(before) == pytest.approx(wanted, rel=1e-3)
    write_rows([{"text": passage} for passage in passages])
    _, small = evaluated(capsys, folder, "small")
    assert float(after) == pytest.approx(small["perplexity"]["value"], rel=1e-3)
    assert float(kl) == pytest.approx(small["kl"], rel=0.02)


def test_a_scoring_job_ends_with_the_overall_figure(folder, capsys, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    ran = gptj(capsys, "batch", "in.jsonl", "out.csv", "--score", "--model", folder)
    rows, tokens = distributions(reference(folder), folder)
    figure, count = re.search(r"Overall perplexity: ([\d.]+) .*over (\d+) tokens", ran.err).groups()
    assert float(figure) == pytest.approx(perplexity(rows, tokens), rel=1e-3)
    assert int(count) == len(tokens)
