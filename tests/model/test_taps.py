"""Reads and edits of the residual stream on a CPU, against transformers with forward hooks."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from serve_app.loading import prepare
from serve_app.model.build import build_runner
from serve_app.model.gptj import GPTJ
from serve_app.model.plain.backend import Backend
from serve_app.model.precision import torch_dtype
from serve_app.model.residual import Read, Taps
from serve_app.model.runner import LocalRunner
from serve_app.settings.engine import EngineSettings
from tests.support.models import narrow_folder
from tests.support.taps import (
    every_kind_of_edit,
    every_state,
    prompts_batch,
    random_edit,
    with_hooks,
)

LAYERS, WIDTH = 3, 128
SHAPE = {"num_hidden_layers": LAYERS, "hidden_size": WIDTH, "num_attention_heads": 4}
SHAPE |= {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256}
FAMILIES = {
    "gptj": {"rotary_dim": 8},
    "gpt_neox": {"intermediate_size": 256},
    "codegen": {"rotary_dim": 8},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Map each family to a random model and the folder in which transformers has saved it."""
    models = {}
    for family, own in FAMILIES.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SHAPE, **own)
        model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.05
        model.get_input_embeddings().weight.normal_(mean=0.5)
        folder = tmp_path_factory.mktemp(family)
        model.save_pretrained(folder)
        shutil.copy(narrow_folder() / "tokenizer.json", folder)
        models[family] = model, folder
    return models


def load(folder, plain=False, **given):
    given = {"dtype": "float32", "kv_cache_tokens": 2048} | given
    info, parts = prepare(EngineSettings(model=str(folder), device="cpu", **given))
    dtype = torch_dtype(info.dtype)
    if plain:
        return LocalRunner(GPTJ(Backend(info.config, torch.device("cpu"), dtype), parts), 128)
    return build_runner(info.config, parts, dtype, info.settings)


def errors(runner, model, lengths=(9, 21)):
    """Return the relative errors of every layer's states, and of the logits, after many edits."""
    batch = prompts_batch(lengths)
    edits = every_kind_of_edit(LAYERS, sum(lengths), WIDTH)
    states, logits = with_hooks(model, batch, edits)
    result = runner.run(every_state(batch, edits, LAYERS))
    outputs, read = result.split([len(lengths), states[..., 0].numel()])
    pairs = [*zip(read.view_as(states), states, strict=True)]
    pairs.append((runner.logits(outputs), logits[batch.output_rows]))
    return [float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs]


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_states_and_logits_equal_those_of_hooks(saved, family, plain):
    model, folder = saved[family]
    assert max(errors(load(folder, plain), model)) < 1e-5


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("depth", range(LAYERS + 1))
def test_a_step_stops_at_its_depth_and_returns_reads_in_their_order(saved, depth, plain):
    model, folder = saved["gptj"]
    runner, batch = load(folder, plain), prompts_batch([30, 11])
    edits = every_kind_of_edit(LAYERS, 41, WIDTH)
    asked = [(depth, [40, 3]), (0, [2]), (depth, []), (depth // 2, [7, 7]), (depth, [4])]
    reads = [Read(layer, np.array(rows, np.int64)) for layer, rows in asked]
    result = runner.run(replace(batch, taps=Taps(edits, reads, depth)))

    states, _ = with_hooks(model, batch, edits)
    wanted = [states[depth, batch.output_rows], *(states[layer, rows] for layer, rows in asked)]
    torch.testing.assert_close(result, torch.cat(wanted), atol=1e-4, rtol=0)
    assert runner.progress() == depth
    assert not runner.kv[depth:].any()
