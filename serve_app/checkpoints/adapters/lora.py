"""Merges a PEFT LoRA adapter into each tensor as it is read."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from serve_app.checkpoints.adapters.peft import read_adapter
from serve_app.checkpoints.formats.fields import Fields
from serve_app.checkpoints.formats.stored import (
    CheckedTensors,
    Shape,
    Stored,
    Tensors,
    check_tensors,
)
from serve_app.checkpoints.layouts import finetuneanon, pythia
from serve_app.checkpoints.sources.folders import Folder
from serve_app.errors import CheckpointError

_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.default)?(?:\.weight)?")
_EMBEDDING = re.compile(r".*\.(wte|embed_in)\.weight")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class Adapter:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.fields, tensors = read_adapter(folder, "LORA")
        if self.fields.get("init_lora_weights", True) not in _PLAIN_STARTS:
            self.fields.refuse(
                "init_lora_weights",
                "such an adapter needs altered base weights. Have PEFT save it as a plain LoRA",
            )
        for variant in ("layer_replication", "alora_invocation_tokens", "target_parameters"):
            if self.fields.get(variant):
                self.fields.refuse(variant, "such an adapter cannot be merged into a GPT-J")
        if not tensors:
            raise CheckpointError(f"{folder} holds no tensors. Save the adapter again")
        self.factors: dict[str, Tensors] = defaultdict(dict)
        self.replacements: Tensors = {}
        for key, stored in tensors.items():
            name = key.removeprefix("base_model.model.")
            if factor := _FACTOR.fullmatch(name):
                self.factors[factor[1]][f"{factor[1]}.lora_{factor[2]}"] = stored
            else:
                self.replacements[_base_name(name.replace(".base_layer.", "."))] = stored

    def merged_into(self, weights: CheckedTensors) -> CheckedTensors:
        weights = self._replaced(weights)
        tensors = dict(weights.tensors)
        for module, factors in self.factors.items():
            name = _base_name(f"{module}.weight")
            if name not in tensors or len(tensors[name].shape) != 2:
                raise self._foreign(next(iter(factors.values())))
            tensors[name] = self._adapted(module, tensors[name], bool(_EMBEDDING.fullmatch(name)))
        return replace(weights, tensors=tensors)

    def _replaced(self, weights: CheckedTensors) -> CheckedTensors:
        """Whole tensors saved with the adapter, which may have a new vocabulary."""
        rows = weights.config.vocab_size
        for name, stored in self.replacements.items():
            if name not in weights.tensors:
                raise self._foreign(stored)
            if _EMBEDDING.fullmatch(name) and stored.shape:
                rows = stored.shape[0]
        expected = {name: stored.shape for name, stored in weights.tensors.items()}
        for name, shape in expected.items():
            if _EMBEDDING.fullmatch(name) or name.startswith("lm_head."):
                expected[name] = (rows, *shape[1:])
        tensors = weights.tensors | self.replacements
        check_tensors(tensors, expected, self.folder)
        return replace(weights, config=replace(weights.config, vocab_size=rows), tensors=tensors)

    def _adapted(self, module: str, base: Stored, embedding: bool) -> Stored:
        rank = self._setting(module, "rank_pattern", "r").count("r")
        alpha = self._setting(module, "alpha_pattern", "lora_alpha").number("lora_alpha")
        scale = alpha / (math.sqrt(rank) if self.fields.get("use_rslora") else rank)
        outputs, inputs = base.shape[::-1] if embedding else base.shape
        shapes: dict[str, Shape] = {"A": (rank, inputs), "B": (outputs, rank)}
        if self.fields.get("use_dora"):
            if embedding:
                self.fields.refuse("use_dora", f"DoRA on the embedding {module} cannot be merged")
            shapes["magnitude_vector"] = (outputs,)
        expected = {f"{module}.lora_{role}": shape for role, shape in shapes.items()}
        check_tensors(self.factors[module], expected, self.folder)
        factors = [self.factors[module][name] for name in expected]
        load = partial(_merge, base, scale, embedding, *factors)
        return replace(base, origin=f"{base.origin}, merged with {self.folder},", load=load)

    def _setting(self, module: str, patterns: str, key: str) -> Fields:
        """The first pattern that matches the end of a module's name overrides the common value."""
        value: Any = self.fields.get(key)
        for pattern, special in self.fields.section(patterns).values.items():
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    value = special
                    break
            except re.error:
                self.fields.refuse(patterns, f"'{pattern}' is not a regular expression")
        return Fields({key: value}, self.fields.where)

    def _foreign(self, stored: Stored) -> CheckpointError:
        return CheckpointError(
            f"{stored.origin} matches no weight of the model. Use the base model that the adapter "
            "was trained on, or merge it with PEFT's merge_and_unload"
        )


def _base_name(name: str) -> str:
    return pythia.rename(finetuneanon.rename(name))


def _merge(
    base: Stored, scale: float, embedding: bool, a: Stored, b: Stored, norms: Stored | None = None
) -> Tensor:
    up, down = b.read().float(), a.read().float()
    merged = base.read().to(torch.float32, copy=True)
    merged.addmm_(*((down.T, up.T) if embedding else (up, down)), alpha=scale)
    if norms:
        merged *= (norms.read().float() / merged.norm(dim=1))[:, None]
    return merged
