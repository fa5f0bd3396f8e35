"""`gptj convert --quantize`, and the folders that it writes."""

import json
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from serve_app.cli import build_cli
from serve_app.errors import GptjError
from serve_app.evaluation import calibration_text
from serve_app.loading import prepare
from serve_app.settings.engine import EngineSettings
from tests.checkpoints.builders import IDS, assert_refused, edit_json, logits
from tests.checkpoints.quantised_builders import save_gptq
from tests.support.engines import STORY, load_engine, run


def convert(*arguments):
    CliRunner().invoke(build_cli(), ["convert", *map(str, arguments)], catch_exceptions=False)


def prompt_logits(engine, prompt):
    (choice,) = run(engine, prompt, max_tokens=0, return_logits=True)
    return torch.tensor(choice.prompt_logits)


def served(source, **settings):
    return prompt_logits(load_engine(source, **settings), IDS[0].tolist())


def divergence(found, exact):
    return (exact.softmax(1) * (exact.log_softmax(1) - found.log_softmax(1))).sum(1).mean()


def test_int8_is_what_the_setting_gives(pristine, out):
    convert(pristine, out, "--quantize", "int8")
    assert torch.equal(served(out), served(pristine, quantize="int8"))


@pytest.mark.slow
def test_int4_starts_with_no_conversion(pristine, expected, out, monkeypatch):
    convert(pristine, out, "--quantize", "int4")
    for rounding in ("model.quantize.stacked", "loading.calibrated"):
        monkeypatch.setattr(f"serve_app.{rounding}", pytest.fail)
    info, _ = prepare(EngineSettings(model=str(out)))
    assert info.settings.quantize == "int4"
    assert torch.equal(served(out), served(out, quantize="int4"))
    assert divergence(served(out), expected) < 0.3


@pytest.mark.slow
def test_compensation_beats_quick_rounding(out, monkeypatch):
    """Not on `trained_folder`, which carries Pythia's q, k and v biases in its weights."""
    pythia = "EleutherAI/pythia-14m"
    monkeypatch.setattr(calibration_text, "TEXTS", 16)  # Writing them takes most of the time.
    convert(pythia, out, "--quantize", "int4")
    small = {"kv_cache_tokens": 2048, "speculate": 0}
    exact = load_engine(pythia, **small)
    rounded = [load_engine(out, **small), load_engine(pythia, quantize="int4", **small)]
    # Fresh samples of the exact model. One short passage is too few tokens for a steady ratio.
    sampled = {"n": 16, "max_tokens": 96, "temperature": 1, "seed": 100, "ignore_eos": True}
    losses = torch.zeros(2)
    for sample in run(exact, [0], **sampled):
        wanted = prompt_logits(exact, sample.token_ids)
        for index, engine in enumerate(rounded):
            losses[index] += divergence(prompt_logits(engine, sample.token_ids), wanted)
    compensated, quick = losses
    assert compensated < 0.8 * quick


def test_imported_values_are_kept(model, tmp_path, out):
    meant = save_gptq(model, tmp_path / "gptq")
    convert(tmp_path / "gptq", out, "--quantize", "int4")
    given, written = (list(prepare(EngineSettings(model=f))[1]) for f in (tmp_path / "gptq", out))
    for name in ("weight", "scale", "offset"):
        assert torch.equal(getattr(given[1].contract, name), getattr(written[1].contract, name))
    assert divergence(served(out), logits(meant)) < 0.1


@pytest.mark.slow
def test_a_calibration_file_reads_the_same_however_it_was_saved(pristine, tmp_path):
    lines = STORY.strip().split(". ") * 8
    files = {
        "plain.txt": "\n".join(lines).encode(),
        "windows.txt": "\r\n\r\n".join(lines).encode("utf-16"),
        "rows.jsonl": "\n".join(json.dumps({"text": line}) for line in lines).encode("utf-8-sig"),
        "other.txt": "\n".join(lines).upper().encode(),
    }
    results = []
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
        out = tmp_path / f"{name}.out"
        convert(pristine, out, "--quantize", "int4", "--calibration", tmp_path / name)
        results.append(served(out))
    assert [torch.equal(results[0], other) for other in results[1:]] == [True, True, False]


@pytest.mark.parametrize(
    ("scheme", "name", "data", "words"),
    [
        ("int8", "a.txt", b"a", "only for --quantize int4"),
        ("int4", "a.txt", b"Too short", "has 10 tokens, and calibration needs 2,048"),
        ("int4", "a.txt", b"", "has no prompts"),
        ("int4", "a.jsonl", b'{"text": "a"}\n{"te', "line 2"),
        ("int4", "a.jsonl", b'{"token_ids": [272]}', "from 0 to 271"),
    ],
)
def test_bad_calibration_writes_nothing(pristine, tmp_path, out, scheme, name, data, words):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(GptjError, match=words):
        convert(pristine, out, "--quantize", scheme, "--calibration", tmp_path / name)
    assert not out.exists()


def test_a_later_version_is_refused_and_transformers_does_not_mistake_the_folder(pristine, out):
    from transformers import AutoConfig

    convert(pristine, out, "--quantize", "int8")
    with pytest.raises(ValueError, match="gptj-serve"):
        AutoConfig.from_pretrained(out)
    edit_json(out / "config.json", quantization_config={"version": 2, "weights": "int8"})
    assert_refused(out, "version", "Upgrade")


@pytest.mark.parametrize("scheme", ["int4", "int8"])
def test_a_folder_of_version_1_gives_the_logits_that_it_gave(scheme):
    folder = Path(__file__).parents[2] / f"compatibility/{scheme}-version-1"
    saved = torch.tensor(json.loads((folder / "last_logits.json").read_text()))
    torch.testing.assert_close(served(folder)[-1], saved, atol=0.01, rtol=0)
