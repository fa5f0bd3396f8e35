"""Merges a LoRA adapter into each tensor as it is read."""

import re
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from serve_app.checkpoints.adapters.folded_norms import norms_after_ours, read_origin
from serve_app.checkpoints.adapters.layers import GPTJ_MODULES, layer_factors
from serve_app.checkpoints.adapters.lora import Adapter, StoredFactors, base_name
from serve_app.checkpoints.formats.stored import (
    CheckedTensors,
    Stored,
    Tensors,
    as_floats,
    check_tensors,
)
from serve_app.checkpoints.layouts import gptj
from serve_app.checkpoints.layouts.configs import QUANTISED
from serve_app.checkpoints.sources.folders import Folder
from serve_app.errors import CheckpointError

_EMBEDDING = re.compile(r".*\.(wte|embed_in)\.weight")


def merged(weights: CheckedTensors, adapter: Adapter, folder: Folder) -> CheckedTensors:
    """Return the weights with an adapter merged in lazily. `folder` is the base model's folder."""
    if weights.layout == QUANTISED:
        raise CheckpointError(
            f"{adapter.folder} cannot be merged into a folder that `gptj convert` has quantised. "
            "Serve it with adapters=, or convert the original with --lora"
        )
    weights = replace(weights, tensors=as_floats(weights.tensors), quantized="none")
    if adapter.classifier:
        weights = _as_classifier(weights, adapter)
    weights = _replaced(weights, adapter)
    tensors = dict(weights.tensors)
    if moved := _moved_by_conversion(adapter, tensors):
        tensors |= _merged_after_conversion(weights, adapter, moved, folder)
    for module, rows in adapter.token_rows.items():
        base = _matrix(tensors, module, adapter, rows)
        tokens = adapter.trained_tokens(module, base.shape[0])
        check_tensors({module: rows}, {module: (len(tokens), base.shape[1])}, adapter.folder)
        trained = replace(base, load=partial(_with_rows, base, tokens, rows))
        # A tied LM head is the embedding under a second name, so it gets the trained rows too.
        tensors |= {name: trained for name, stored in tensors.items() if stored is base}
    for module, stored in adapter.factors.items():
        if module in moved:
            continue
        base = _matrix(tensors, module, adapter, next(iter(stored.values())))
        name = base_name(f"{module}.weight")
        embedding = bool(_EMBEDDING.fullmatch(name))
        if embedding and adapter.fields.get("use_dora"):
            adapter.fields.refuse("use_dora", f"DoRA on the embedding {module} cannot be merged")
        factors = adapter.factors_of(module, *base.shape[:: -1 if embedding else 1])
        origin = f"{base.origin}, merged with {adapter.folder},"
        tensors[name] = replace(base, origin=origin, load=partial(_merge, base, factors, embedding))
        if factors.bias:
            name = name.removesuffix("weight") + "bias"
            load = partial(_add_bias, tensors.get(name), factors.bias, factors.scale)
            tensors[name] = replace(factors.bias, load=load)
    return replace(weights, tensors=tensors)


def _moved_by_conversion(adapter: Adapter, tensors: Tensors) -> list[str]:
    """Return the adapter's modules that name no tensor of the checkpoint, if that is a GPT-J.

    They may be a Pythia's or a CodeGen's, whose matrices `gptj convert` has since renamed and
    reordered. `_merged_after_conversion` merges them, or raises.
    """
    if gptj.EMBEDDING not in tensors:
        return []
    return [module for module in adapter.factors if base_name(f"{module}.weight") not in tensors]


def _merged_after_conversion(
    weights: CheckedTensors, adapter: Adapter, modules: list[str], folder: Folder
) -> Tensors:
    """Merge a Pythia's or CodeGen's LoRA `modules` into a checkpoint converted to GPT-J's layout.

    Return only the tensors that change.
    """
    origin = read_origin(weights, folder)
    norms = norms_after_ours(origin, weights) if origin else None
    changed: Tensors = {}
    for module in modules:
        factors = layer_factors(adapter, module, weights.config, norms, gptj_names=True)
        for (layer, target), (down, shift, up) in factors:
            if adapter.fields.get("use_dora"):
                adapter.fields.refuse("use_dora", "merge it into the model that it was trained on")
            name = f"transformer.h.{layer}.{GPTJ_MODULES[target]}"
            if (base := weights.tensors.get(f"{name}.weight")) is None:
                raise adapter.foreign(next(iter(adapter.factors[module].values())))
            changed[f"{name}.weight"] = replace(base, load=partial(_add_product, base, up.T, down))
            if shift.any():
                load = partial(_add_product, weights.tensors.get(f"{name}.bias"), up.T, shift)
                changed[f"{name}.bias"] = Stored(base.origin, base.shape[:1], torch.float32, load)
    return changed


def _add_product(base: Stored | None, left: Tensor, right: Tensor) -> Tensor:
    return left @ right + (base.read() if base else 0)


def _as_classifier(weights: CheckedTensors, adapter: Adapter) -> CheckedTensors:
    """Replace the LM head with the adapter's classifier head, as it was during training."""
    tensors = {name: one for name, one in weights.tensors.items() if "lm_head." not in name}
    config = replace(weights.config, has_lm_head=False)
    return replace(weights, config=config, tensors=tensors, classifier=adapter.classifier)


def _matrix(tensors: Tensors, module: str, adapter: Adapter, factor: Stored) -> Stored:
    base = tensors.get(base_name(f"{module}.weight"))
    if base is None or len(base.shape) != 2:
        raise adapter.foreign(factor)
    return base


def _replaced(weights: CheckedTensors, adapter: Adapter) -> CheckedTensors:
    """Replace the model's tensors with any full copies that were saved with the adapter.

    If the adapter's embedding has another number of rows, that becomes the vocabulary size.
    """
    rows = weights.config.vocab_size
    for name, stored in adapter.replacements.items():
        if name not in weights.tensors:
            raise adapter.foreign(stored)
        if _EMBEDDING.fullmatch(name) and stored.shape:
            rows = stored.shape[0]
    expected = {name: stored.shape for name, stored in weights.tensors.items()}
    for name, shape in expected.items():
        if _EMBEDDING.fullmatch(name) or name.startswith("lm_head."):
            expected[name] = (rows, *shape[1:])
    tensors = weights.tensors | adapter.replacements
    check_tensors(tensors, expected, adapter.folder)
    return replace(weights, config=replace(weights.config, vocab_size=rows), tensors=tensors)


def _with_rows(base: Stored, tokens: list[int], rows: Stored) -> Tensor:
    weight = base.read().to(torch.float32, copy=True)
    weight[tokens] = rows.read().float()
    return weight


def _merge(base: Stored, factors: StoredFactors, embedding: bool) -> Tensor:
    up = factors.up.read().float()
    down = factors.down.read().float()
    weight = base.read().to(torch.float32, copy=True)
    weight.addmm_(*((down.T, up.T) if embedding else (up, down)), alpha=factors.scale)
    if factors.norms:
        weight *= (factors.norms.read().float() / weight.norm(dim=1))[:, None]
    return weight


def _add_bias(base: Stored | None, bias: Stored, scale: float) -> Tensor:
    return bias.read().float() * scale + (base.read() if base else 0)
