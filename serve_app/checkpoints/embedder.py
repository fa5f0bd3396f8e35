"""Reads the files in which sentence-transformers says how a model embeds. This imports no torch."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

from serve_app.checkpoints.formats.fields import Fields
from serve_app.checkpoints.formats.files import escapes, reading
from serve_app.checkpoints.sources.folders import Folder
from serve_app.errors import CheckpointError
from serve_app.protocol.heads import Embedder, PoolingMode

MODULES_FILE = "modules.json"
BRACKETS_KEY = "sgpt_brackets"
"""Our own field of config.json, which says whether texts are wrapped in brackets before they are
embedded. SGPT's `specb` models need that, and only their name says so."""
_TRANSFORMER_FILE = "sentence_bert_config.json"
_PROMPTS_FILE = "config_sentence_transformers.json"
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_weightedmean_tokens": "weightedmean",
}
"""Maps the pooling flags of older releases to modes. The other flags end in their mode's name."""
_UNDERSTOOD = {
    *("max_seq_length", "do_lower_case", "prompts", "default_prompt_name", "truncate_dim"),
    *("pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension"),
    *("__version__", "similarity_fn_name", "unpad_inputs"),
}
"""The settings that are honoured, or that change no vector."""
_USUAL_VALUES = {
    "model_type": "SentenceTransformer",
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    # With a chat template, this gains a "message" entry and every text is templated. We refuse
    # that.
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}


class EmbedderFiles(NamedTuple):
    """The files that sentence-transformers saved in a folder. A plain GPT-J has none."""

    paths: Mapping[str, Path] = {}
    """Maps each file's name within the folder to its local copy."""
    modules: Sequence[str] = ()
    """The class names that modules.json lists."""
    pooling: Path | None = None
    """The Pooling module's config."""


def embedder_files(folder: Folder) -> EmbedderFiles:
    if (path := folder.find_optional(MODULES_FILE)) is None:
        return EmbedderFiles()
    modules = _modules(path)
    poolings = [f"{place}/config.json" for kind, place in modules if kind == "Pooling"]
    found = {name: folder.find(name) for name in (_TRANSFORMER_FILE, _PROMPTS_FILE, *poolings)}
    return EmbedderFiles(
        {MODULES_FILE: path} | {name: path for name, path in found.items() if path},
        [kind for kind, _ in modules],
        found[poolings[0]] if poolings else None,
    )


def read_brackets(config: Fields, names: Iterable[str]) -> bool | None:
    """Return whether texts must be wrapped in SGPT's brackets, or None if that is unknown.

    The config's `sgpt_brackets` decides. Without it, `specb` in one of the model's `names` means
    yes.
    """
    config.require(BRACKETS_KEY, False, True)
    is_specb = any(re.search(r"\bspecb\b", name.replace("_", "-"), re.IGNORECASE) for name in names)
    brackets: bool | None = config.get(BRACKETS_KEY, is_specb or None)
    return brackets


def read_embedder(
    files: EmbedderFiles, tokenizer: Mapping[str, Any], brackets: bool | None
) -> Embedder:
    """Read a model's pooling mode, prompt prefixes and length limit for embedding.

    `tokenizer` is the content of its tokenizer_config.json. A setup that we do not support raises
    nothing: the result's `fault` describes it.
    """
    plain = Embedder(brackets=brackets, keeps_end=tokenizer.get("truncation_side") == "left")
    if not files.paths:
        return plain

    def optional(name: str) -> Fields:
        return Fields.read(files.paths[name]) if name in files.paths else Fields({}, name)

    kinds = files.modules
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        supported = "only Transformer, Pooling and Normalize are supported"
        return replace(plain, fault=f"its modules are {', '.join(kinds):.200}, and {supported}")
    if files.pooling is None:
        raise CheckpointError(
            f"{files.paths[MODULES_FILE]} lists a Pooling module whose config.json is missing. "
            "Copy the module's folder there"
        )
    pooling = Fields.read(files.pooling)
    modes = _modes(pooling)
    if len(modes) != 1 or modes[0] not in get_args(PoolingMode):
        supported = f"only one of {', '.join(get_args(PoolingMode))} is supported"
        return replace(plain, fault=f"it pools by {modes!r:.100}, and {supported}")
    transformer, model = optional(_TRANSFORMER_FILE), optional(_PROMPTS_FILE)
    for fields in (transformer, model, pooling):
        if name := _not_understood(fields):
            return replace(
                plain, fault=f"its setting {name!a:.60} is not supported with that value"
            )
    prefixes = _prefixes(model)
    if any(prefixes.values()) and not pooling.get("include_prompt", True):
        return replace(plain, fault="it leaves its prompts out of the pooling")
    tokenizer_limit = tokenizer.get("model_max_length")
    limit = tokenizer_limit if type(tokenizer_limit) is int and tokenizer_limit > 0 else None
    if transformer.get("max_seq_length") is not None:
        limit = transformer.count("max_seq_length")
    return replace(
        plain,
        mode=modes[0],
        normalizes="Normalize" in kinds,
        max_tokens=limit,
        lower_case=bool(transformer.get("do_lower_case")),
        prefixes=prefixes,
        dimensions=model.count("truncate_dim") if model.get("truncate_dim") else None,
    )


def _not_understood(fields: Fields) -> str | None:
    """Return the name of the first setting that we do not honour and that may change a vector."""
    for name, value in fields.values.items():
        is_known = name in _UNDERSTOOD or name.startswith("pooling_mode_")
        if not (is_known or value in (None, "", [], {}) or value == _USUAL_VALUES.get(name)):
            return name
    return None


def _modules(path: Path) -> list[tuple[str, str]]:
    """Return the class name and the folder of each module in modules.json."""
    with reading(path):
        listed = json.loads(path.read_bytes())
        modules = [(module["type"].rpartition(".")[2], module["path"]) for module in listed]
        if any(escapes(place) for _, place in modules):
            raise CheckpointError(f"{path} points outside its folder, so it is refused")
    return modules


def _modes(pooling: Fields) -> list[PoolingMode]:
    named = pooling.get("pooling_mode")
    if named is None:
        flags = [key for key, on in pooling.values.items() if on and "pooling_mode_" in key]
        named = [_MODE_FLAGS.get(key, key.removeprefix("pooling_mode_")) for key in flags]
    return named if isinstance(named, list) else [named]


def _prefixes(settings: Fields) -> dict[str | None, str]:
    """Map each input type (query, document or None) to the text that is put before the input.

    The texts come from the `prompts` setting, chosen as sentence-transformers chooses them.
    """
    prompts = settings.section("prompts").values
    if not all(isinstance(prompt, str | None) for prompt in prompts.values()):
        settings.refuse("prompts", "each must be text")
    default = prompts.get(str(settings.get("default_prompt_name"))) or ""
    documents = (prompts[name] for name in ("document", "passage", "corpus") if name in prompts)
    # The default is only for a text of no stated type.
    return {
        None: default,
        "query": prompts.get("query") or "",
        "document": next(documents, "") or "",
    }
