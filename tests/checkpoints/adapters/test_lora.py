import copy

import pytest
import tokenizers
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from serve_app.checkpoints.checkpoint import open_checkpoint
from serve_app.checkpoints.export.writer import write_checkpoint
from tests.checkpoints.builders import (
    IDS,
    ROWS,
    assert_refused,
    assert_same_logits,
    byte_tokenizer,
    edit_json,
    edit_tensors,
    load_converted,
    logits,
    save_finetuneanon,
)

Q = "base_model.model.transformer.h.0.attn.q_proj"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def tune(model, to, saving=None, **settings):
    """Save an adapter with every trainable value changed, and give PEFT's own logits."""
    torch.manual_seed(1)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | settings
    tuned = get_peft_model(copy.deepcopy(model), LoraConfig(**settings))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.1
    tuned.save_pretrained(to, **({"save_embedding_layers": False} | (saving or {})))
    assert not torch.allclose(logits(tuned), logits(model), atol=0.01)
    return logits(tuned)


@pytest.fixture
def lora(tmp_path):
    return tmp_path / "lora"


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"saving": {"safe_serialization": False}},
        {"target_modules": "all-linear", "use_rslora": True, "bias": "all"},
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"h\.1\.attn\.v_proj": 20}},
        {"target_modules": ["k_proj", "fc_out"], "use_dora": True},
        {"target_modules": ["wte", "lm_head"], "saving": {"save_embedding_layers": True}},
        {"modules_to_save": ["lm_head", "ln_f"]},
        {"target_modules": "all-linear", "lora_bias": True},
        {"trainable_token_indices": {"wte": IDS[0, :2].tolist(), "lm_head": [10, 11]}},
        {"trainable_token_indices": IDS[0, :2].tolist(), "saving": {"save_embedding_layers": True}},
        {"init_lora_weights": "mica"},
        {"init_lora_weights": "nora"},
    ],
    ids=str,
)
def test_merged_logits_equal_pefts(model, folder, lora, out, settings):
    assert_same_logits(folder, tune(model, lora, **settings), out, lora=str(lora))


def test_an_adapter_of_a_compiled_model(model, folder, lora, out):
    wanted = tune(model, lora)
    saved = load_file(lora / "adapter_model.safetensors")
    renamed = {"_orig_mod." + name: tensor.clone() for name, tensor in saved.items()}
    edit_tensors(lora / "adapter_model.safetensors", dict.fromkeys(saved) | renamed)
    assert_same_logits(folder, wanted, out, lora=str(lora))


def test_on_finetuneanon(model, lora, tmp_path, out):
    wanted = tune(model, lora, target_modules="all-linear")
    folder = save_finetuneanon(model, tmp_path / "model", split=True)
    assert_same_logits(folder, wanted, out, lora=str(lora))


def test_on_mesh(mesh, mesh_options, lora, tmp_path, out):
    step = mesh.save(tmp_path / "step_1")
    write_checkpoint(open_checkpoint(str(step), **mesh_options), tmp_path / "base", torch.float32)
    wanted = tune(load_converted(tmp_path / "base"), lora, target_modules="all-linear")
    assert_same_logits(step, wanted, out, lora=str(lora), **mesh_options)


def test_an_adapter_with_its_own_vocabulary(model, folder, lora, out):
    resized = copy.deepcopy(model)
    resized.resize_token_embeddings(ROWS + 8, mean_resizing=False)
    wanted = tune(resized, lora, modules_to_save=["wte", "lm_head"])
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<|user|>"])
    tokenizer.save(str(lora / "tokenizer.json"))
    assert_same_logits(folder, wanted, out, lora=str(lora))
    assert tokenizers.Tokenizer.from_file(str(out / "tokenizer.json")).encode("<|user|>").ids == [
        257
    ]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{Q}.lora_B.weight": None}, ["lacks", "q_proj.lora_B"]),
        ({f"{Q}.lora_A.weight": torch.zeros(4, 64)}, ["q_proj.lora_A", "[4, 64]"]),
        ({f"{Q}.lora_A.weight": torch.full((4, 32), torch.nan)}, ["q_proj.lora_A", "NaN"]),
        ({f"{Q}.lora_magnitude_vector": torch.ones(32)}, ["unexpected", "magnitude"]),
        ({Q.replace("h.0", "h.9") + ".lora_A.weight": torch.ones(4, 32)}, ["h.9", "no weight"]),
        ({"base_model.model.score.weight": torch.ones(2, 32)}, ["score.weight", "no weight"]),
    ],
)
def test_bad_adapter_tensors(model, folder, lora, changes, words):
    tune(model, lora)
    edit_tensors(lora / "adapter_model.safetensors", changes)
    assert_refused(folder, *words, lora=str(lora))


@pytest.mark.parametrize(
    "changes",
    [
        {"peft_type": "PROMPT_TUNING"},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"lora_alpha": None},
        {"alpha_pattern": {"(": 1}},
    ],
)
def test_bad_adapter_configs(model, folder, lora, changes):
    tune(model, lora)
    edit_json(lora / "adapter_config.json", **changes)
    assert_refused(folder, *changes, "adapter_config.json", lora=str(lora))


def test_a_model_is_not_an_adapter(folder):
    assert_refused(folder, "no adapter_config.json", lora=str(folder))
