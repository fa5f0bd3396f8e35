"""Converts the LoRA factors of a GPT-J, CodeGen or Pythia module to fit our fused layers."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from serve_app.checkpoints.adapters.folded_norms import Norms
from serve_app.checkpoints.adapters.lora import LowRank, base_name
from serve_app.checkpoints.layouts import codegen, pythia
from serve_app.errors import CheckpointError
from serve_app.model.adapters.weights import EXPANDING, Target
from serve_app.model.config import ModelConfig

_GPTJ: dict[str, tuple[Target, ...]] = {
    "attn.q_proj": ("q",),
    "attn.k_proj": ("k",),
    "attn.v_proj": ("v",),
    "attn.qkv_proj": ("q", "k", "v"),  # CodeGen packs the three.
    "attn.out_proj": ("out",),
    "mlp.fc_in": ("fc_in",),
    "mlp.fc_out": ("fc_out",),
}
_PYTHIA: dict[str, tuple[Target, ...]] = {
    "attention.query_key_value": ("q", "k", "v"),
    "attention.dense": ("out",),
    "mlp.dense_h_to_4h": ("fc_in",),
    "mlp.dense_4h_to_h": ("fc_out",),
}
_IN_A_LAYER = re.compile(r"(?:transformer\.h|gpt_neox\.layers)\.(\d+)\.(.+)\.weight")

GPTJ_MODULES = {targets[0]: name for name, targets in _GPTJ.items() if len(targets) == 1}


def layer_factors(
    adapter: LowRank, module: str, config: ModelConfig, norms: Norms | None, *, gptj_names: bool
) -> Iterator[tuple[tuple[int, Target], tuple[Tensor, ...]]]:
    """Yield ((layer, target), (down, shift, up)) for each projection that a LoRA module changes.

    A target is one projection, such as q or fc_in, and a packed qkv module yields three. The
    adapter adds (x @ down.T + shift) @ up to the target's output. Raise CheckpointError for a
    module with a Pythia name if `norms` is None, and for a GPT-J or CodeGen name unless
    `gptj_names` is true.
    """
    first = next(iter(adapter.factors[module].values()))
    found = _IN_A_LAYER.fullmatch(base_name(f"{module}.weight"))
    is_pythias = bool(found and found[2] in _PYTHIA)
    targets = found and (_PYTHIA.get(found[2]) or (gptj_names and _GPTJ.get(found[2])))
    if not (found and targets) or (layer := int(found[1])) >= config.layers:
        raise adapter.foreign(first)
    if is_pythias and norms is None:
        raise CheckpointError(
            f"{first.origin} matches no weight of the model, which is not a Pythia. If it was "
            "converted from one, convert it again, so that it keeps the norms that adapters need"
        )
    outputs = config.inner if "fc_in" in targets else config.width * len(targets)
    stored = adapter.factors_of(
        module, outputs, config.inner if "fc_out" in targets else config.width
    )
    down = stored.down.read().float().clone()
    up = stored.up.read().float().T
    shift = torch.zeros(len(down))
    if is_pythias and norms is not None and targets[0] in EXPANDING:
        scale, offset = torch.tensor(norms[layer, int("fc_in" in targets)])
        down, shift = down * scale, down @ offset
    if stored.bias:  # The bias becomes one more rank, whose input is always 1.
        down = torch.cat([down, torch.zeros_like(down[:1])])
        shift = torch.cat([shift, torch.ones(1)])
        up = torch.cat([up, stored.bias.read()[None]])
    up = up * stored.scale
    if len(targets) > 1:
        up = up[:, (pythia if is_pythias else codegen).qkv_order(config)]
    for target, own in zip(targets, up.chunk(len(targets), 1), strict=True):
        yield (layer, target), (down, shift, own)
