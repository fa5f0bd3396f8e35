"""Reads a PEFT LoRA adapter's tensors, and checks them against its config."""

import math
import re
from collections import defaultdict
from typing import Any, NamedTuple, Protocol

from serve_app.checkpoints.adapters.peft import read_adapter
from serve_app.checkpoints.formats.fields import Fields
from serve_app.checkpoints.formats.stored import (
    Shape,
    Stored,
    Tensors,
    check_tensors,
)
from serve_app.checkpoints.layouts import finetuneanon, pythia
from serve_app.checkpoints.layouts.heads import SCORE
from serve_app.checkpoints.sources.folders import Folder
from serve_app.errors import CheckpointError

_FACTOR = re.compile(
    r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.default)?(?:\.weight|(\.bias))?"
)
_TOKEN_ROWS = re.compile(r"(.+)\.trainable_tokens_delta(?:\.default)?")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class StoredFactors(NamedTuple):
    scale: float
    down: Stored
    up: Stored
    bias: Stored | None
    norms: Stored | None
    """DoRA's magnitude vector."""


class LowRank(Protocol):
    """The low-rank factors of an adapter, which come from PEFT's files or from arrays."""

    factors: dict[str, Tensors]
    """Maps each module's name to its tensors."""

    def factors_of(self, module: str, outputs: int, inputs: int) -> StoredFactors: ...

    def foreign(self, stored: Stored) -> CheckpointError: ...


class Adapter:
    """A LoRA adapter as PEFT saved it, with its tensors sorted by kind and by module."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.fields, tensors = read_adapter(folder, "LORA")
        if self.fields.get("init_lora_weights", True) not in _PLAIN_STARTS:
            self.fields.refuse(
                "init_lora_weights",
                "such an adapter needs altered base weights. Have PEFT save it as a plain LoRA",
            )
        for variant in (
            "layer_replication",
            "alora_invocation_tokens",
            "target_parameters",
            "kasa_config",
            "arrow_config",
            "use_bdlora",
            "use_qalora",
        ):
            if self.fields.get(variant):
                self.fields.refuse(variant, "such an adapter cannot be merged into a GPT-J")
        if not tensors:
            raise CheckpointError(f"{folder} holds no tensors. Save the adapter again")
        self.factors: dict[str, Tensors] = defaultdict(dict)
        self.replacements: Tensors = {}
        self.token_rows: Tensors = {}
        """Maps an embedding or LM head to the rows that PEFT's `trainable_token_indices`
        trained."""
        self.classifier: Tensors = {}
        """The classifier head's weight, if the adapter was trained for sequence classification."""
        for key, stored in tensors.items():
            name = key.removeprefix("base_model.model.").replace(".token_adapter.", ".")
            if name == SCORE and self.fields.get("task_type") == "SEQ_CLS":
                self.classifier[name] = stored
            elif factor := _FACTOR.fullmatch(name):
                self.factors[factor[1]][f"{factor[1]}.lora_{factor[2]}{factor[3] or ''}"] = stored
            elif rows := _TOKEN_ROWS.fullmatch(name):
                self.token_rows[rows[1]] = stored
            else:
                self.replacements[base_name(name.replace(".base_layer.", "."))] = stored

    def factors_of(self, module: str, outputs: int, inputs: int) -> StoredFactors:
        """Return a module's LoRA factors and their scale, after checking their shapes."""
        rank = self._setting(module, "rank_pattern", "r").count("r")
        alpha = self._setting(module, "alpha_pattern", "lora_alpha").number("lora_alpha")
        scale = alpha / (math.sqrt(rank) if self.fields.get("use_rslora") else rank)
        shapes: dict[str, Shape] = {"A": (rank, inputs), "B": (outputs, rank)}
        for role, setting in (("B.bias", "lora_bias"), ("magnitude_vector", "use_dora")):
            if self.fields.get(setting):
                shapes[role] = (outputs,)
        stored = self.factors[module]
        check_tensors(
            stored, {f"{module}.lora_{role}": shapes[role] for role in shapes}, self.folder
        )
        a, b = (stored[f"{module}.lora_{role}"] for role in "AB")
        others = (stored.get(f"{module}.lora_{role}") for role in ("B.bias", "magnitude_vector"))
        return StoredFactors(scale, a, b, *others)

    def trained_tokens(self, module: str, rows: int) -> list[int]:
        """Return the token ids whose rows of `module` were trained, from `trainable_token_indices`.

        That field is a list of ids, or maps suffixes of module names to such lists. Raise
        CheckpointError unless the module has a list, and all its ids are below `rows`.
        """
        tokens = self.fields.get("trainable_token_indices")
        if isinstance(tokens, dict):
            tokens = next((own for end, own in tokens.items() if module.endswith(end)), None)
        if not isinstance(tokens, list) or not all(
            type(n) is int and 0 <= n < rows for n in tokens
        ):
            self.fields.refuse(
                "trainable_token_indices", f"{module} needs a list of ids below {rows}"
            )
        return tokens

    def _setting(self, module: str, patterns: str, key: str) -> Fields:
        """Return a config with the one field `key`, set to this module's LoRA rank or alpha.

        `patterns` names the config's table of overrides, such as `rank_pattern`. The first regular
        expression there that matches the module wins. With none, the config's own `key` is used.
        """
        value: Any = self.fields.get(key)
        for pattern, special in self.fields.section(patterns).values.items():
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    value = special
                    break
            except re.error:
                self.fields.refuse(patterns, f"'{pattern}' is not a regular expression")
        return Fields({key: value}, self.fields.where)

    def foreign(self, stored: Stored) -> CheckpointError:
        """Return the error for an adapter's tensor that matches no weight of the model."""
        return CheckpointError(
            f"{stored.origin} matches no weight of the model. Use the base model that the adapter "
            "was trained on, or merge it with PEFT's merge_and_unload"
        )


def base_name(name: str) -> str:
    """Translate an adapter's name for a tensor into the name that our checkpoint readers use.

    An adapter that was trained on a model with no LM head has names such as `h.0...`, so the
    missing `transformer.` or `gpt_neox.` is added. finetuneanon's names are changed to GPT-J's, and
    Pythia's LM head is renamed `lm_head`.
    """
    name = re.sub(r"^(?=h\.|wte\.)", "transformer.", name)
    name = re.sub(r"^(?=layers\.|embed_in\.)", "gpt_neox.", name)
    return pythia.rename(finetuneanon.rename(name))
