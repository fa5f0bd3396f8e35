"""Reads and edits of the residual stream on a CPU, against transformers with forward hooks."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from serve_app.checkpoints.checkpoint import open_checkpoint
from serve_app.checkpoints.export.writer import write_checkpoint, write_quantised
from serve_app.loading import prepare, prepare_checkpoint, read_adapter
from serve_app.model.build import build_runner
from serve_app.model.gptj import GPTJ
from serve_app.model.plain.backend import Backend
from serve_app.model.precision import torch_dtype
from serve_app.model.residual import Read, Taps
from serve_app.model.runner import LocalRunner
from serve_app.settings.engine import EngineSettings
from tests.support.adapters import save_adapter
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


def errors(runner, model, lengths=(9, 21), **changes):
    """Return the relative errors of every layer's states, and of the logits, after many edits."""
    batch = replace(prompts_batch(lengths), **changes)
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


@pytest.mark.parametrize("plain", [False, True])
def test_an_edit_that_overflows_fails_its_own_sequence_and_spoils_no_kv(saved, plain):
    """The later "set" would hide a NaN from the output row, and the KV would then be shared."""
    runner, batch = load(saved["gptj"][1], plain), prompts_batch([20, 20, 5])
    healing = random_edit(LAYERS, "set", [39], WIDTH)
    expected = runner.run(every_state(batch, [healing], LAYERS))
    kv = runner.kv.clone()
    rows = np.concatenate([batch.output_rows, *[np.arange(45)] * (LAYERS + 1)])
    failed = (rows >= 20) & (rows < 40)
    for kind, scale in [("add", 1e20), ("set", 3e38), ("remove", -3e38), ("add", np.nan)]:
        edits = [random_edit(1, kind, [37], WIDTH, scale), healing]
        found = runner.run(every_state(batch, edits, LAYERS))
        assert found[failed].isnan().all()
        assert torch.equal(found[~failed], expected[~failed])
        assert torch.equal(runner.kv, kv)


@pytest.mark.parametrize(
    ("taps", "named"),
    [
        (Taps([], [Read(2, np.arange(1))], 1), "cannot read a later layer"),
        (Taps([], [Read(1, np.array([4]))], 1), "a row that this step does not have"),
        (Taps([random_edit(1, "add", [0], WIDTH - 1)], [], 1), "do not fit"),
    ],
)
def test_taps_that_do_not_fit_their_step_never_reach_the_kernel(saved, taps, named):
    with pytest.raises(ValueError, match=named):
        load(saved["gptj"][1]).run(replace(prompts_batch([4]), taps=taps))


PRECISIONS = [
    ({"dtype": "float32"}, 1e-5),
    ({"dtype": "float16"}, 3e-3),
    ({"dtype": "bfloat16"}, 2e-2),
    ({"dtype": "bfloat16", "kv_dtype": "int8"}, 3e-2),
    ({"quantize": "int8"}, 4e-2),
    ({"quantize": "int4"}, 0.25),
]


@pytest.mark.parametrize(("settings", "tolerance"), PRECISIONS, ids=str)
def test_every_precision_keeps_the_coordinates_and_the_bits(saved, settings, tolerance):
    model, folder = saved["gpt_neox"]
    runner = load(folder, **settings)
    assert "compiled" in runner.describe()
    assert max(errors(runner, model)) < tolerance

    alone, crowd = prompts_batch([7]), prompts_batch([7, 300, 1])
    edits = every_kind_of_edit(LAYERS, 7, WIDTH)
    others = [edit._replace(rows=edit.rows + 7) for edit in every_kind_of_edit(LAYERS, 300, WIDTH)]
    reads = [Read(layer, np.arange(7)) for layer in range(LAYERS + 1)]
    expected = runner.run(replace(alone, taps=Taps(edits, reads, LAYERS)))
    found = runner.run(replace(crowd, taps=Taps(others[:4] + edits + others[4:], reads, LAYERS)))
    assert torch.equal(found[0], expected[0]) and torch.equal(found[3:], expected[1:])
    assert torch.equal(found[2], runner.run(crowd)[2])  # This sequence has no taps.
    early = runner.run(replace(crowd, taps=Taps(edits, [], 2)))
    assert torch.equal(early[0], expected[1:].view(LAYERS + 1, 7, WIDTH)[2, -1])


@pytest.mark.parametrize("scale", [1e5, 1e15])
@pytest.mark.parametrize("plain", [False, True])
def test_a_state_too_large_for_float16_gives_the_right_result(saved, plain, scale):
    model, folder = saved["gptj"]
    runner, batch = load(folder, plain, dtype="float16"), prompts_batch([12, 4])
    edits = [random_edit(1, "add", [3, 15], WIDTH, scale)]
    found = runner.logits(runner.run(replace(batch, taps=Taps(edits, [], LAYERS))))
    _, logits = with_hooks(model, batch, edits)
    torch.testing.assert_close(found, logits[batch.output_rows], atol=0.01, rtol=0)


@pytest.mark.parametrize("settings", [settings for settings, _ in PRECISIONS[:4]], ids=str)
def test_kv_blocks_that_held_nan_are_clean_when_they_are_used_again(saved, settings):
    runner, batch = load(saved["gptj"][1], **settings), prompts_batch([3, 21])
    expected = runner.run(batch)
    whole_blocks = prompts_batch([48])
    nan = np.full((48, WIDTH), np.nan, np.float32)
    assert (
        runner.run(replace(whole_blocks, override_rows=np.arange(48), overrides=nan)).isnan().all()
    )
    assert torch.equal(runner.run(batch), expected)


@pytest.mark.slow
def test_edits_apply_to_a_model_with_an_adapter(saved, tmp_path):
    model, folder = saved["gptj"]
    tuned = save_adapter(model, tmp_path, r=2, target_modules="all-linear")
    info, _ = prepare(EngineSettings(model=str(folder), device="cpu", adapters=[str(tmp_path)]))
    (adapter,) = info.adapters.values()
    runner = load(folder)
    runner.stage_adapter(read_adapter(info, adapter))(0)
    assert max(errors(runner, tuned.get_base_model(), adapters=np.zeros(30, np.int64))) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_converted_model_keeps_the_originals_coordinates(saved, family, tmp_path):
    model, folder = saved[family]
    checkpoint = open_checkpoint(str(folder))
    write_checkpoint(checkpoint, tmp_path / "stock", torch.float32)
    assert max(errors(load(tmp_path / "stock"), model)) < 1e-5
    settings = EngineSettings(model=str(folder), device="cpu", quantize="int8")
    parts = prepare_checkpoint(checkpoint, settings)[1]
    write_quantised(checkpoint, tmp_path / "int8", parts, "int8", torch.float32)
    assert max(errors(load(tmp_path / "int8"), model)) < 4e-2
