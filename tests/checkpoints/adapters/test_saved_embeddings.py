"""Adapters that PEFT saved with copies of the embedding and the head."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from serve_app.checkpoints.adapters.unmerged import read_unmerged
from serve_app.cli import build_cli
from serve_app.errors import CheckpointError
from serve_app.loading import prepare
from serve_app.settings.engine import EngineSettings
from tests.checkpoints.builders import END, IDS, byte_tokenizer, edit_tensors, logits, save
from tests.checkpoints.quantised_builders import Kind, save_ggml
from tests.support.adapters import save_adapter
from tests.support.engines import load_engine, run
from tests.support.models import TRAINED

pytestmark = pytest.mark.slow

EMBEDDING = "base_model.model.transformer.wte.weight"


@pytest.fixture
def tuned(tmp_path):
    return tmp_path / "tuned"


def rounded(model, *dtypes):
    model = copy.deepcopy(model)
    for dtype in dtypes:
        model.to(dtype)
    return model


def card_of(source, adapter, **settings):
    return prepare(EngineSettings(model=str(source), adapters=(str(adapter),), **settings))[0]


def assert_as_in_peft(source, tuned, peft_model, atol=1e-5):
    engine = load_engine(source, adapters=[str(tuned)])
    (choice,) = run(engine, IDS[0].tolist(), adapter="tuned", max_tokens=0, return_logits=True)
    wanted = logits(peft_model)
    found = torch.tensor(choice.prompt_logits)[:, : wanted.shape[1]]
    torch.testing.assert_close(found.softmax(1), wanted.softmax(1), atol=atol, rtol=0)


def test_untouched_copies_are_served(model, pristine, tuned):
    peft_model = save_adapter(model, tuned, with_embeddings=True, r=2)
    assert EMBEDDING in load_file(tuned / "adapter_model.safetensors")
    assert_as_in_peft(pristine, tuned, peft_model)


def test_a_pythia_resized_to_its_tokenizer(tuned):
    from transformers import AutoTokenizer, GPTNeoXForCausalLM

    model = GPTNeoXForCausalLM.from_pretrained(TRAINED, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(TRAINED)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    model.resize_token_embeddings(len(tokenizer))
    peft_model = save_adapter(model, tuned, size=0.01, with_embeddings=True, r=2)
    tokenizer.save_pretrained(tuned)
    assert_as_in_peft(TRAINED, tuned, peft_model, atol=5e-3)  # As for Pythia with no adapter.


@pytest.mark.parametrize(
    ("served_as", "trained_as"),
    [
        ([], [torch.bfloat16]),
        ([], [torch.float16, torch.float32]),
        ([torch.float16], []),
        ([torch.float16], [torch.bfloat16]),
    ],
    ids=str,
)
def test_another_precision_is_no_change(model, tmp_path, tuned, served_as, trained_as):
    save_adapter(rounded(model, *trained_as), tuned, with_embeddings=True, r=2)
    assert card_of(save(rounded(model, *served_as), tmp_path / "base"), tuned).adapters


@pytest.mark.parametrize(
    ("name", "change"), [(EMBEDDING, 1e-3), ("base_model.model.lm_head.weight", 1e-4)]
)
def test_one_trained_value_is_a_change(model, pristine, tuned, name, change):
    save_adapter(model, tuned, with_embeddings=True, r=2)
    weight = load_file(file := tuned / "adapter_model.safetensors")[name].clone()
    weight[200, 3] += change
    edit_tensors(file, {name: weight})
    with pytest.raises(CheckpointError, match=rf"changes .*{name[-12:]}, so it can only be merged"):
        card_of(pristine, tuned)


@pytest.mark.parametrize("rows", [END, 300])
def test_a_vocabulary_that_loses_or_gains_tokens_is_a_change(model, pristine, tuned, rows):
    resized = copy.deepcopy(model)
    resized.resize_token_embeddings(rows, mean_resizing=False)
    save_adapter(resized, tuned, with_embeddings=True, r=2)
    with pytest.raises(CheckpointError, match="can only be merged"):
        card_of(pristine, tuned)


def test_tokens_added_in_spare_rows_need_merging(model, pristine, tuned):
    save_adapter(model, tuned, with_embeddings=True, r=2)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<|im_end|>"])
    tokenizer.save(str(tuned / "tokenizer.json"))
    with pytest.raises(CheckpointError, match=r"adds <\|im_end\|> to the tokenizer"):
        card_of(pristine, tuned)


def test_a_quantised_model_knows_its_original(model, pristine, tuned, tmp_path, out):
    save_adapter(model, tuned, with_embeddings=True, r=2)
    assert card_of(pristine, tuned, quantize="int4").adapters
    CliRunner().invoke(build_cli(), ["convert", str(pristine), str(out), "--quantize", "int8"])
    info = card_of(out, tuned)
    other = rounded(model)
    other.transformer.wte.weight.data[5] *= 1.01
    save_adapter(other, tmp_path / "other", with_embeddings=True, r=2)
    with pytest.raises(CheckpointError, match=r"changes transformer\.wte\.weight"):
        read_unmerged(info, "other", str(tmp_path / "other"))


def test_another_programs_rounding_leaves_nothing_to_compare(model, tuned, tmp_path):
    save_adapter(model, tuned, with_embeddings=True, r=2)
    save_ggml(model, file := tmp_path / "ggml.bin", Kind.Q4_0)
    with pytest.raises(CheckpointError, match="cannot be compared"):
        card_of(file, tuned)
