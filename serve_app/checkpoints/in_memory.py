"""Opens a transformers model that is already in memory, with the readers of a checkpoint's files.

Its configs and its tokenizer are saved to a temporary folder. Its weights are copied straight from
memory, one tensor at a time.
"""

import copy
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import torch

from serve_app.checkpoints.checkpoint import Checkpoint, checkpoint_of, open_adapter
from serve_app.checkpoints.formats.stored import Stored, Tensors
from serve_app.checkpoints.generation import GENERATION_FILE
from serve_app.checkpoints.layouts import configs
from serve_app.checkpoints.layouts.detect import read_tensors
from serve_app.checkpoints.sources.folders import Folder
from serve_app.errors import CheckpointError, SettingsError
from serve_app.settings.engine import EngineSettings


class _ModelFolder(Folder):
    """The temporary folder of a model in memory. Errors name the model instead of the path."""

    def __init__(self, path: Path, model: Any) -> None:
        super().__init__(path)
        self._name = f"the {type(model).__name__} in memory"

    def __str__(self) -> str:
        return self._name


def name_of(model: Any) -> str:
    """Return the source that a model was loaded from, or else its class's name."""
    return str(getattr(model, "name_or_path", None) or type(model).__name__)


@contextmanager
def open_in_memory(model: Any, tokenizer: Any, settings: EngineSettings) -> Iterator[Checkpoint]:
    """Yield the model as a checkpoint, whose `parts` can also be read after the block has ended.

    `tokenizer` is a tokenizer object, or None if the setting of that name gives a source.
    """
    for name in ("revision", "training_config"):
        if getattr(settings, name):
            raise SettingsError(f"{name}: does not apply to a model in memory")
    _require_transformers_class(model)
    if tokenizer is None and not settings.tokenizer:
        raise SettingsError(
            "tokenizer: a model in memory needs its tokenizer, as an object, a hub id or a folder"
        )
    with tempfile.TemporaryDirectory() as scratch:
        folder = _ModelFolder(Path(scratch), model)
        _save_configs(model, folder.path)
        declared = configs.read_config(folder)
        _require_unchanged_code(model, folder)
        if tokenizer is not None:
            _save_tokenizer(tokenizer, folder.path)
        weights = read_tensors(declared, _tensors(model, folder), folder, folder)
        yield checkpoint_of(
            weights,
            folder,
            open_adapter(settings.lora),
            source=name_of(model),
            # The tokenizer that was given wins over one that was saved with `lora`.
            tokenizer=settings.tokenizer or scratch,
            lora=settings.lora,
            chat_template=settings.chat_template,
        )


def _require_transformers_class(model: Any) -> None:
    kind = type(model)
    if _is_pefts(kind):
        raise CheckpointError(_peft_advice(f"The model is a {kind.__name__}"))
    if not (kind.__module__.startswith("transformers.models.") and hasattr(model, "config")):
        raise CheckpointError(
            f"The model is a {kind.__module__}.{kind.__name__}, whose code cannot be run here. "
            "Give one of transformers' own GPT-J, GPT-NeoX or CodeGen models, with no wrapper"
        )


def _require_unchanged_code(model: Any, where: Folder) -> None:
    """Raise if a module has been replaced or hooked, since only the weights would be served."""
    with torch.device("meta"):
        stock = dict(type(model)(copy.deepcopy(model.config)).named_modules(remove_duplicate=False))
    for name, module in model.named_modules(remove_duplicate=False):
        kind = type(module)
        place = f"{name} in {where}" if name else str(where)
        if _is_pefts(kind):
            raise CheckpointError(_peft_advice(f"{place} is one of PEFT's layers"))
        if kind is not type(stock.get(name)):
            raise CheckpointError(
                f"{place} is a {kind.__module__}.{kind.__name__}, which its config does not "
                "describe. Only changes to the values of the weights can be served"
            )
        # accelerate replaces `forward` to move tensors between devices, which changes no result.
        is_patched = "forward" in vars(module) and not hasattr(module, "_hf_hook")
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        # transformers' own hooks only record hidden states.
        owners = (getattr(hook, "__module__", None) or "" for hook in hooks)
        if is_patched or not all(owner.startswith("transformers.") for owner in owners):
            raise CheckpointError(
                f"{place} has a hook or a replaced forward method, which would not run here. "
                "Remove it; the option interventions changes hidden states"
            )


def _is_pefts(kind: type) -> bool:
    return kind.__module__.startswith("peft.")


def _peft_advice(problem: str) -> str:
    return (
        f"{problem}, whose adapter would be left out. Give the result of PEFT's merge_and_unload, "
        "or save the adapter and give it as lora or adapters"
    )


def _save_configs(model: Any, folder: Path) -> None:
    # `architectures` still names the class that saved the checkpoint, which may have other heads.
    config = json.loads(model.config.to_json_string(use_diff=False))
    config["architectures"] = [type(model).__name__]
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    if generation := getattr(model, "generation_config", None):
        generation.to_json_file(folder / GENERATION_FILE)


def _save_tokenizer(tokenizer: Any, folder: Path) -> None:
    from transformers import PreTrainedTokenizerBase

    if isinstance(tokenizer, tokenizers.Tokenizer):
        tokenizer.save(str(folder / "tokenizer.json"))
    elif isinstance(tokenizer, PreTrainedTokenizerBase):
        tokenizer.save_pretrained(folder)
    else:
        raise SettingsError(
            "tokenizer: must be a tokenizer of transformers or tokenizers, a hub id or a folder, "
            f"not a {type(tokenizer).__name__}"
        )


def _tensors(model: Any, where: Folder) -> Tensors:
    """Return the model's weights as lazy tensors. Each loads as a copy, so none is ever shared."""
    tensors = {}
    for name, tensor in model.state_dict().items():
        origin = f"{name} in {where}"
        if tensor.is_meta:
            raise CheckpointError(
                f"{origin} is on the meta device, so it has no values. Load the model with no "
                "offloading"
            )
        load = partial(tensor.to, "cpu", copy=True, memory_format=torch.contiguous_format)
        tensors[name] = Stored(origin, tuple(tensor.shape), tensor.dtype, load)
    return tensors
