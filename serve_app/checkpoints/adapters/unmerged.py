"""Prepares a LoRA adapter to be served beside the model's own weights."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from serve_app.checkpoints.adapters.lora import Adapter, base_name
from serve_app.checkpoints.chat import chat_format, read_notes
from serve_app.checkpoints.formats.files import some
from serve_app.checkpoints.generation import read_generation
from serve_app.checkpoints.layouts.pythia import qkv_order
from serve_app.checkpoints.sources.folders import open_folder
from serve_app.errors import CheckpointError
from serve_app.model.adapters.weights import EXPANDING, AdapterWeights, Factors, Target
from serve_app.model.precision import cast
from serve_app.protocol.card import AdapterCard, ModelCard

_GPTJ: dict[str, tuple[Target, ...]] = {
    "attn.q_proj": ("q",),
    "attn.k_proj": ("k",),
    "attn.v_proj": ("v",),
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
_AT_EITHER_END = ("wte", "embed_in", "lm_head", "embed_out")


def read_unmerged(model: ModelCard, name: str, source: str) -> tuple[AdapterCard, AdapterWeights]:
    adapter = Adapter(open_folder(source))
    _refuse_if_only_mergeable(adapter)
    kept_as = torch.float16 if model.dtype == "float16" else torch.float32
    weights, digest = AdapterWeights(), hashlib.sha256()
    for module in sorted(adapter.factors):
        for place, factors in _factors(adapter, module, model):
            arrays = [cast(tensor, kept_as, f"{module} in {source}").numpy() for tensor in factors]
            weights[place] = Factors(*arrays)
            digest.update(repr(place).encode())
            for array in arrays:
                digest.update(array.data)
    rank, most = (
        max(len(factors.shift) for factors in weights.values()),
        model.settings.max_adapter_rank,
    )
    if most and rank > most:
        raise CheckpointError(f"{source} has rank {rank}, but max_adapter_rank is {most}")
    generation = read_generation([adapter.folder], model.tokenizer_json, model.config.vocab_size)
    notes, end = read_notes(adapter.folder), model.chat.special_tokens.get("eos_token", "")
    own_chat = notes.template and not model.settings.chat_template
    card = AdapterCard(
        name=name,
        version=digest.hexdigest(),
        source=source,
        rank=rank,
        end_tokens=generation.end_tokens,
        chat=chat_format(notes, None, end) if own_chat else None,
    )
    return card, weights


def read_from_folder(
    model: ModelCard, name: str, source: str
) -> tuple[AdapterCard, AdapterWeights]:
    """One of `adapters_dir`. If it is broken its card says why, with no path of the server's."""
    try:
        return read_unmerged(model, name, source)
    except CheckpointError as error:
        fault = str(error).replace(f"{Path(source).parent}/", "")
        return AdapterCard(name=name, fault=fault), {}


def _refuse_if_only_mergeable(adapter: Adapter) -> None:
    outer = [module for module in adapter.factors if module.endswith(_AT_EITHER_END)]
    changed = [*adapter.replacements, *adapter.token_rows, *outer]
    if changed or adapter.fields.get("use_dora"):
        reason = f"changes {some(changed)}" if changed else "is a DoRA"
        raise CheckpointError(
            f"{adapter.folder} {reason}, so it can only be merged: serve it with lora= instead"
        )


def _factors(
    adapter: Adapter, module: str, model: ModelCard
) -> Iterator[tuple[tuple[int, Target], tuple[Tensor, ...]]]:
    config, norms = model.config, model.folded_norms
    found = _IN_A_LAYER.fullmatch(base_name(f"{module}.weight"))
    targets = found and (_GPTJ if norms is None else _PYTHIA).get(found[2])
    if not (found and targets) or (layer := int(found[1])) >= config.layers:
        raise adapter.foreign(next(iter(adapter.factors[module].values())))
    outputs = config.inner if "fc_in" in targets else config.width * len(targets)
    stored = adapter.factors_of(
        module, outputs, config.inner if "fc_out" in targets else config.width
    )
    down, up = stored.down.read().float().clone(), stored.up.read().float().T
    shift = torch.zeros(len(down))
    if norms is not None and targets[0] in EXPANDING:
        scale, offset = torch.tensor(norms[layer, int("fc_in" in targets)])
        down, shift = down * scale, down @ offset
    if stored.bias:  # One more rank, whose input is always 1.
        down = torch.cat([down, torch.zeros_like(down[:1])])
        shift, up = torch.cat([shift, torch.ones(1)]), torch.cat([up, stored.bias.read()[None]])
    up = up * stored.scale
    if len(targets) > 1:
        up = up[:, qkv_order(config)]
    for target, own in zip(targets, up.chunk(len(targets), 1), strict=True):
        yield (layer, target), (down, shift, own)
