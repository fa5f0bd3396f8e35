import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from serve_app import LLM
from serve_app.checkpoints.checkpoint import open_checkpoint
from serve_app.checkpoints.layouts import mesh
from tests.checkpoints.builders import (
    END,
    IDS,
    assert_refused,
    assert_same_logits,
    edit_json,
    truncate,
)
from tests.checkpoints.mesh_builder import ROWS, WIDTH, MeshModel


@pytest.fixture
def step(mesh, tmp_path):
    return mesh.save(tmp_path / "run/step_9")


@pytest.mark.parametrize(
    ("shape", "full"),
    [
        ({"layers": 12, "shards": 2}, False),
        ({"layers": 11, "shards": 8}, False),
        ({"layers": 11, "shards": 2, "dtype": torch.float32}, True),
        ({"layers": 1, "shards": 8, "dtype": torch.float16}, True),
        ({"layers": 1, "shards": 1, "rotary": None}, False),
    ],
)
def test_logits_equal_a_forward_pass_by_shards(shape, full, tmp_path, out):
    mesh = MeshModel(**shape)
    step = mesh.save(tmp_path / "step_1", full)
    assert_same_logits(step, mesh.logits(), out, **mesh.options(tmp_path))


def test_empty_pieces(mesh, step, mesh_options, out):
    for shard in step.iterdir():
        pieces = [shard / f"{n}.npz" for n in range(16)]
        arrays = [array for piece in pieces for array in np.load(piece).values()]
        for piece in pieces:
            np.savez(piece, *(arrays if piece.name == "0.npz" else []))
    assert_same_logits(step, mesh.logits(), out, **mesh_options)


def test_norms_copied_to_every_shard_are_not_summed(tmp_path, out):
    mesh = MeshModel(layers=1, shards=8)
    for module in mesh.params.values():
        for name in module.keys() & {"scale", "offset", "b"}:
            module[name][1:] = module[name][0]
    assert_same_logits(mesh.save(tmp_path / "step_1"), mesh.logits(), out, **mesh.options(tmp_path))


def test_the_engine_takes_it_directly(mesh, step, mesh_options):
    llm = LLM(str(step), kv_cache_tokens=256, **mesh_options)
    [result] = llm.score([IDS[0, 1:].tolist()], context=IDS[0, :1].tolist())
    wanted = mesh.logits().log_softmax(-1)[:-1].gather(1, IDS[0, 1:, None])[:, 0]
    assert result.token_logprobs == pytest.approx(wanted.tolist(), abs=1e-3)


def test_a_run_folder_gives_the_last_listed_step(mesh, step, mesh_options, out):
    run = step.parent
    step.rename(run / "step_10")
    for other in (9, 11):
        MeshModel(layers=2, seed=other).save(run / f"step_{other}")
    assert_refused(run, "no meta.json", "step_9, step_10, step_11", **mesh_options)
    (run / "meta.json").write_text(json.dumps({"step": 10, "checkpoints": [9, 10], "aux": {}}))
    assert_same_logits(run, mesh.logits(), out, **mesh_options)
    edit_json(run / "meta.json", checkpoints=[9, 12])
    assert_refused(run, "lacks step_12", **mesh_options)
    edit_json(run / "meta.json", checkpoints=[])
    assert_refused(run, "checkpoints in", **mesh_options)


def test_the_training_json_gives_what_the_arrays_cannot(step, mesh_options):
    config = open_checkpoint(str(step.parent), **mesh_options).config
    assert (config.heads, config.rotary_dim, config.context, config.eos_token_id) == (8, 4, 64, END)
    assert_refused(step, "training JSON", "--config", tokenizer=mesh_options["tokenizer"])


def test_the_released_shape_needs_no_training_json(step, mesh_options, monkeypatch):
    shape = {"vocab_size": ROWS, "width": WIDTH, "inner": 4 * WIDTH, "layers": 2, "heads": 4}
    monkeypatch.setattr(mesh, "GPTJ_6B", replace(mesh.GPTJ_6B, **shape, rotary_dim=6))
    config = open_checkpoint(str(step), tokenizer=mesh_options["tokenizer"]).config
    assert (config.heads, config.rotary_dim, config.context) == (4, 6, 2048)


@pytest.mark.parametrize(
    "changes",
    [
        {"pe": "t5"},
        {"norm": "rmsnorm"},
        {"layers": 3},
        {"d_model": 128},
        {"n_vocab": 50400},
        {"cores_per_replica": 8},
        {"n_heads": None},
        {"seq": None},
    ],
)
def test_a_training_json_that_does_not_fit(step, mesh_options, changes):
    edit_json(Path(mesh_options["training_config"]), **changes)
    assert_refused(step, f"{next(iter(changes))} in", "training.json", **mesh_options)


def rewrite(piece, change):
    np.savez(piece, *change(list(np.load(piece).values())))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def drop_a_leaf(step, shards):
    for shard in shards:
        rewrite(step / f"shard_{shard}/3.npz", lambda arrays: arrays[1:])


def fill_with_nan(arrays):
    return [np.full(array.shape, np.nan, np.float32) for array in arrays]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda step: shutil.rmtree(step / "shard_0"), ["lacks shard_0"]),
        (lambda step: shutil.rmtree(step / "shard_1"), ["1 of its 2 shards"]),
        (lambda step: (step / "shard_1/10.npz").unlink(), ["shard_1/10.npz is missing"]),
        (lambda step: truncate(step / "shard_1/2.npz"), ["shard_1/2.npz", "truncated"]),
        (lambda step: flip_a_bit(step / "shard_1/3.npz"), ["shard_1/3.npz", "damaged"]),
        (lambda step: drop_a_leaf(step, [1]), ["shard_1 has 26 arrays"]),
        (lambda step: drop_a_leaf(step, [0, 1]), ["26 arrays a shard"]),
        (lambda step: rewrite(step / "shard_1/3.npz", reversed), ["shard_1/3.npz", "shape"]),
        (lambda step: rewrite(step / "shard_1/1.npz", fill_with_nan), ["q_proj", "1.npz", "NaN"]),
    ],
)
def test_damaged_steps(step, mesh_options, damage, words):
    damage(step)
    assert_refused(step, *words, **mesh_options)


def test_the_v2_layout_is_refused(tmp_path):
    (tmp_path / "params").mkdir()
    np.savez(tmp_path / "params/shard_0.npz", np.zeros(3))
    assert_refused(tmp_path, "v2 layout")
