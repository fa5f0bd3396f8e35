import copy

import pytest
import torch
from transformers import AutoTokenizer, GPTNeoXConfig, GPTNeoXForCausalLM

from serve_app.cli.convert import convert
from tests.checkpoints.builders import (
    END,
    ROWS,
    as_pickle,
    assert_refused,
    assert_same_logits,
    edit_json,
    load_converted,
    logits,
    save,
)
from tests.support.models import TRAINED


@pytest.fixture(scope="module")
def pythia():
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = GPTNeoXConfig(**shape, intermediate_size=96, vocab_size=ROWS, eos_token_id=END)
    model = GPTNeoXForCausalLM(config)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.15
    return model


def test_random_pythia(pythia, tmp_path, out):
    assert_same_logits(save(pythia, tmp_path / "model"), logits(pythia), out)


def test_pythia_as_first_published(pythia, tmp_path, out):
    folder = save(pythia, tmp_path / "model")
    buffers = ("bias", "masked_bias", "rotary_emb.inv_freq")
    as_pickle(folder, {f"gpt_neox.layers.0.attention.{name}": torch.ones(4) for name in buffers})
    edit_json(folder / "config.json", ["rope_parameters"], rotary_pct=0.25, rotary_emb_base=10000)
    assert_same_logits(folder, logits(pythia), out)


def test_lora_on_pythia(pythia, tmp_path, out):
    from peft import LoraConfig, get_peft_model

    settings = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    tuned = get_peft_model(copy.deepcopy(pythia), settings)
    tuned.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    folder = save(pythia, tmp_path / "model")
    assert_same_logits(folder, logits(tuned), out, lora=str(tmp_path / "lora"))


@pytest.mark.slow
def test_trained_pythia_converts_to_a_stock_gptj(out):
    convert(TRAINED, out)
    text = "The river rose all night, and by morning the bridge was  gone \N{WAVING HAND SIGN}"
    ours, theirs = AutoTokenizer.from_pretrained(out), AutoTokenizer.from_pretrained(TRAINED)
    inputs = ours(text, return_tensors="pt")
    assert inputs.input_ids[0].tolist() == theirs(text).input_ids
    assert (ours.eos_token_id, len(ours)) == (theirs.eos_token_id, 50304)
    source = GPTNeoXForCausalLM.from_pretrained(TRAINED, dtype=torch.float32)
    with torch.no_grad():
        found, wanted = (m(**inputs).logits.softmax(-1) for m in (load_converted(out), source))
    assert torch.equal(found.argmax(-1), wanted.argmax(-1))
    torch.testing.assert_close(found, wanted, atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [
        {"use_parallel_residual": False},
        {"rotary_emb_base": 500000},
        {"rope_scaling": {"type": "linear", "factor": 2}},
        {"hidden_act": "relu"},
    ],
)
def test_other_gpt_neox_models_are_refused(pythia, changes, tmp_path):
    folder = save(pythia, tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, *changes, "supported")
