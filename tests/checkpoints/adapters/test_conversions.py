"""An adapter on each conversion of the model that PEFT trained it on."""

import numpy as np
import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    CodeGenConfig,
    CodeGenForCausalLM,
    GPTNeoXConfig,
    GPTNeoXForCausalLM,
)

from serve_app.checkpoints.adapters.folded_norms import NORMS_FILE
from serve_app.checkpoints.checkpoint import open_checkpoint
from serve_app.checkpoints.export.writer import write_checkpoint, write_quantised
from serve_app.errors import CheckpointError
from serve_app.loading import prepare_checkpoint
from serve_app.settings.engine import EngineSettings
from tests.checkpoints.builders import END, ROWS, save
from tests.support.adapters import save_adapter
from tests.support.engines import load_engine, run

PROMPT = [5, 9, 2, 7, 7, 3]
ROUTES = {"stock": ["stock"], "int8": ["int8"], "stock, int8": ["stock", "int8"]}
ROUTES["int8, stock"] = ["int8", "stock"]


def trained(kind):
    torch.manual_seed(0)
    common = {"vocab_size": ROWS, "eos_token_id": END, "bos_token_id": END}
    if kind == "pythia":
        shape = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = GPTNeoXForCausalLM(GPTNeoXConfig(**shape, intermediate_size=96, **common))
    else:
        shape = {"n_embd": 64, "n_layer": 2, "n_head": 4, "rotary_dim": 8}
        model = CodeGenForCausalLM(CodeGenConfig(**shape, **common))
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    return model.eval()


def converted(folder, route):
    for form in route:
        checkpoint, out = open_checkpoint(str(folder)), folder.with_name(f"{folder.name}-{form}")
        if form == "stock":
            write_checkpoint(checkpoint, out, torch.float32)
        else:
            settings = EngineSettings(model=folder, device="cpu", quantize=form)
            parts = prepare_checkpoint(checkpoint, settings)[1]
            write_quantised(checkpoint, out, parts, form, torch.float32)
        folder = out
    return folder


def error(engine, peft_model, **options):
    """As a share of the logits' length."""
    (found,) = run(engine, PROMPT, max_tokens=1, return_logits=True, **options)
    expected = peft_model(torch.tensor([PROMPT])).logits[0].numpy()
    return np.linalg.norm(found.prompt_logits - expected) / np.linalg.norm(expected)


def adapter_for(model, tmp_path, **given):
    given = {"r": 2, "target_modules": "all-linear"} | given
    return save_adapter(model, tmp_path / "a", **given), str(tmp_path / "a")


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize("kind", ["pythia", "codegen"])
def test_served_beside_it_and_merged_into_it(kind, route, tmp_path):
    model = trained(kind)
    peft_model, adapter = adapter_for(model, tmp_path, lora_bias=True)
    folder = converted(save(model, tmp_path / "model"), route)
    limit = 0.05 if "int8" in route else 1e-4
    engine = load_engine(folder, adapters=[adapter])
    assert error(engine, peft_model, adapter="a") < limit and error(engine, peft_model) > 0.3
    if route[-1] == "stock":
        assert error(load_engine(folder, lora=adapter), peft_model) < limit


def test_its_copy_of_pythias_embedding_is_recognised(tmp_path):
    model = trained("pythia")
    peft_model, adapter = adapter_for(model, tmp_path, with_embeddings=True)
    folder = converted(save(model, tmp_path / "model"), ["stock"])
    assert error(load_engine(folder, adapters=[adapter]), peft_model, adapter="a") < 1e-4


def test_one_trained_on_the_stock_conversion_fits_only_what_was_made_from_that(tmp_path):
    original = save(trained("pythia"), tmp_path / "model")
    stock = converted(original, ["stock"])
    peft_model, adapter = adapter_for(AutoModelForCausalLM.from_pretrained(stock), tmp_path)
    for folder, limit in [(stock, 1e-4), (converted(stock, ["int8"]), 0.05)]:
        assert error(load_engine(folder, adapters=[adapter]), peft_model, adapter="a") < limit
    with pytest.raises(CheckpointError, match="matches no weight"):
        load_engine(converted(original, ["int8"]), adapters=[adapter])


@pytest.mark.parametrize("setting", ["lora", "adapters"])
def test_a_folder_without_its_norms_opens_and_says_how_to_get_adapters(tmp_path, setting):
    model = trained("pythia")
    _, adapter = adapter_for(model, tmp_path)
    folder = converted(save(model, tmp_path / "model"), ["stock"])
    given = {setting: adapter if setting == "lora" else [adapter]}
    np.savez(folder / NORMS_FILE, version=2)
    with pytest.raises(CheckpointError, match="version 2"):
        load_engine(folder, **given)
    (folder / NORMS_FILE).unlink()
    assert error(load_engine(folder), model.requires_grad_(False)) < 1e-4
    with pytest.raises(CheckpointError, match="convert it again"):
        load_engine(folder, **given)


def test_a_dora_is_not_merged_into_a_conversion(tmp_path):
    model = trained("pythia")
    _, adapter = adapter_for(model, tmp_path, use_dora=True)
    with pytest.raises(CheckpointError, match="use_dora"):
        load_engine(converted(save(model, tmp_path / "model"), ["stock"]), lora=adapter)
