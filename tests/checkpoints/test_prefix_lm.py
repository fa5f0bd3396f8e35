"""GPT-JT, which only its stored masks tell from GPT-J."""

import pytest
import torch
from typer.testing import CliRunner

from serve_app.cli import build_cli
from serve_app.cli.convert import convert
from serve_app.errors import CheckpointError
from tests.checkpoints.builders import (
    IDS,
    SHAPE,
    as_pickle,
    assert_refused,
    edit_tensors,
    load_converted,
)
from tests.support.engines import load_engine, reference_logits, run

PROMPT = IDS[0].tolist()
ONES = torch.ones(1, 1, SHAPE["n_positions"], SHAPE["n_positions"])


def masks(*each):
    return {f"transformer.h.{n}.attn.bias": mask.clone() for n, mask in enumerate(each)}


def gptj(*arguments):
    return CliRunner().invoke(build_cli(), list(map(str, arguments)), catch_exceptions=False).output


def first_logits(engine, **options):
    (choice,) = run(engine, PROMPT, max_tokens=1, return_logits=True, **options)
    return torch.tensor(choice.logits[0])


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=0)


@pytest.fixture
def gpt_jt(folder):
    as_pickle(folder, masks(ONES.bool(), ONES.bool()))
    return folder


@pytest.fixture(scope="module")
def bidirectional(pristine, expected):
    last = reference_logits(pristine, PROMPT, torch.ones(len(PROMPT), len(PROMPT)).bool())[-1]
    assert (last - expected[-1]).abs().max() > 0.1
    return last


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float16])
def test_the_stored_masks_decide(folder, bidirectional, expected, dtype):
    for mask, wanted in [(ONES, bidirectional), (ONES.tril(), expected[-1])]:
        edit_tensors(folder / "model.safetensors", masks(mask.to(dtype), mask.to(dtype)))
        engine = load_engine(folder)
        assert_close(first_logits(engine), wanted)
        assert ("bidirectional" in engine.info.describe()) == (mask is ONES)


@pytest.mark.parametrize("causal", [{"prefix_lm": False}, {"attention_window": 32}], ids=str)
def test_a_setting_or_a_request_overrides_them(gpt_jt, expected, causal):
    assert_close(first_logits(load_engine(gpt_jt, **causal)), expected[-1])
    assert_close(first_logits(load_engine(gpt_jt), **causal), expected[-1])


def test_converting_keeps_them(gpt_jt, bidirectional, out):
    gptj("convert", gpt_jt, out)
    assert_close(first_logits(load_engine(out)), bidirectional)
    assert "both directions" in gptj("inspect", out)
    load_converted(out)


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.slow
def test_quantising_keeps_them_and_so_does_converting_back(gpt_jt, out, tmp_path, scheme):
    gptj("convert", gpt_jt, out, "--quantize", scheme)
    gptj("convert", out, tmp_path / "restored")
    for source in (out, tmp_path / "restored"):
        engine = load_engine(source)
        assert torch.equal(first_logits(engine), first_logits(engine, prefix_lm=True))
        assert not torch.equal(first_logits(engine), first_logits(engine, prefix_lm=False))


def test_a_gpt_jt_with_no_masks_needs_the_setting(folder, bidirectional, expected, tmp_path):
    folder = folder.rename(tmp_path / "GPT-JT-6B-v1")
    for attempt in (load_engine, lambda source: convert(str(source), tmp_path / "out")):
        with pytest.raises(CheckpointError, match="Set prefix_lm"):
            attempt(folder)
    for flag, wanted in {"--prefix-lm": bidirectional, "--no-prefix-lm": expected[-1]}.items():
        assert_close(first_logits(load_engine(folder, prefix_lm=flag == "--prefix-lm")), wanted)
        gptj("convert", folder, out := tmp_path / f"gpt-jt{flag}", flag)
        assert_close(first_logits(load_engine(out)), wanted)


def test_masks_that_disagree_are_refused(folder):
    edit_tensors(folder / "model.safetensors", masks(ONES.tril(), ONES))
    assert_refused(folder, "only some layers", "transformer.h.1.attn.bias")
