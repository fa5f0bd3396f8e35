"""LoRA adapters made by PEFT, and PEFT's outputs with them."""

import copy
import warnings

import torch

KINDS = {
    "narrow": {"r": 2, "target_modules": ["q_proj", "v_proj"]},
    "wide": {"r": 9, "target_modules": "all-linear", "use_rslora": True},
    "biased": {
        "r": 4,
        "target_modules": ["k_proj", "out_proj", "fc_out"],
        "lora_bias": True,
        "rank_pattern": {"fc_out": 3},
        "layers_to_transform": [1],
    },
}


def save_adapter(model, folder, seed=1, size=0.1, with_embeddings=False, **settings):
    """Save an adapter whose values are moved by about `size`, and return its PEFT model."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        tuned = get_peft_model(copy.deepcopy(model), LoraConfig(lora_alpha=6, **settings))
        for parameter in tuned.parameters():
            if parameter.requires_grad:
                parameter.data += torch.randn_like(parameter) * size
        tuned.save_pretrained(folder, save_embedding_layers=with_embeddings)
    return tuned.eval().requires_grad_(False)


def save_kinds(model, folder):
    """Save one adapter of each kind in `folder`.

    Return a map from each adapter's name to its PEFT model, and from None to the base model.
    """
    tuned = {name: save_adapter(model, folder / name, **kind) for name, kind in KINDS.items()}
    return {None: model} | tuned


def listed(folder):
    return [str(folder / name) for name in KINDS]


def peft_greedy(model, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1, :50257].argmax()))
    return ids[-count:]
