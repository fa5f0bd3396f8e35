"""Finds a checkpoint's tokenizer, and fits its vocabulary to the embedding's rows."""

import json
import logging
import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from serve_app.checkpoints.formats.files import read_json, reading, some
from serve_app.checkpoints.formats.stored import CheckedTensors
from serve_app.checkpoints.generation import is_leftover_end, read_first
from serve_app.checkpoints.layouts.configs import PYTHIA
from serve_app.checkpoints.sources.folders import Folder
from serve_app.checkpoints.sources.locating import open_folder
from serve_app.errors import CheckpointError, first_line
from serve_app.model.config import GPTJ_6B, ModelConfig

logger = logging.getLogger(__name__)

GPT2 = "openai-community/gpt2"
SPARE_ROW = "<|extratoken_{}|>"
_GPT2_ROWS = range(50257, GPTJ_6B.vocab_size + 1)
_USUAL_ENDS = ("<|endoftext|>", "[EOS]", "</s>")
_USUAL_FILES = ("tokenizer.json", "vocab.json")
_DESCRIPTIONS = ("tokenizer_config.json", "special_tokens_map.json")
_ADVICE = "Name the model's own tokenizer (tokenizer=ID_OR_FOLDER, or --tokenizer)"


class FoundTokenizer(NamedTuple):
    json: str
    end_token: int
    end_name: str
    folder: Folder


def has_tokenizer(folder: Folder) -> bool:
    return bool(folder.find_optional(*_USUAL_FILES) or folder.other_vocabularies())


def read_tokenizer(weights: CheckedTensors, folder: Folder, chosen: str | None) -> FoundTokenizer:
    """Read the `chosen` tokenizer, or else the folder's, or else GPT-2's if its size fits."""
    if chosen is not None:
        folder = open_folder(chosen)
    named = Path(chosen).expanduser() if chosen else None
    path = named if named and named.is_file() else folder.find(*_USUAL_FILES)
    if path and path.name == "vocab.json":
        if (merges := folder.find("merges.txt")) is None:
            raise CheckpointError(f"{folder} has vocab.json but no merges.txt. Copy it there")
        spec = _load_with_transformers(folder, [path, merges])
    elif path:
        spec = read_json(path)
    elif others := folder.other_vocabularies():
        path = others[0]
        spec = _load_with_transformers(folder, others)
    else:
        rows = weights.config.vocab_size
        if chosen is not None or weights.layout == PYTHIA or rows not in _GPT2_ROWS:
            raise CheckpointError(
                f"{folder} has no tokenizer.json or vocab.json, nor any other tokenizer, for this "
                f"model's vocabulary of {rows}. {_ADVICE}"
            )
        logger.warning("%s has no tokenizer files: using GPT-2's, as GPT-J-6B does", folder)
        return read_tokenizer(weights, folder, GPT2)
    with reading(path):
        _fit(spec, weights.config.vocab_size, path)
        text = json.dumps(spec, ensure_ascii=False)
        tokenizer = tokenizers.Tokenizer.from_str(text)
    _check_spellings(tokenizer, weights.spellings, path)
    end = _end_token(tokenizer, weights.config, folder)
    return FoundTokenizer(text, end, tokenizer.decode([end], skip_special_tokens=False), folder)


@lru_cache(1)  # Each adapter calls this with the same model's tokenizer.
def added_tokens(tokenizer_json: str) -> Mapping[str, int]:
    """Map the text of each added token to its id."""
    added = json.loads(tokenizer_json)["added_tokens"]
    return {token["content"]: token["id"] for token in added}


def with_special_tokens(tokenizer_json: str, tokens: Collection[int]) -> str:
    """Mark these added tokens as special, so that a message's text cannot forge a turn's end."""
    spec = json.loads(tokenizer_json)
    for token in spec["added_tokens"]:
        if token["id"] in tokens:
            token["special"] = True
    return json.dumps(spec, ensure_ascii=False)


def _check_spellings(
    tokenizer: tokenizers.Tokenizer, stored: tuple[bytes, ...], path: Path
) -> None:
    """Raise if the tokens stored in a weights file disagree with the tokenizer.

    Only ASCII tokens are compared, since converters differ in how they wrote partial characters.
    """
    known = [n for n, text in enumerate(stored) if text.isascii() and tokenizer.id_to_token(n)]
    texts = tokenizer.decode_batch([[token] for token in known], skip_special_tokens=False)
    for token, text in zip(known, texts, strict=True):
        if stored[token].decode() not in (text, ""):
            raise CheckpointError(
                f"Token {token} is {stored[token].decode()!r:.60} in the weights file, but "
                f"{text!r:.60} in {path}. {_ADVICE}"
            )


def _load_with_transformers(folder: Folder, vocabulary: Sequence[Path]) -> dict[str, Any]:
    """Return the content of the tokenizer.json that transformers builds from other files."""
    from transformers import AutoTokenizer, GPT2Config

    optional = [folder.find_optional(name) for name in (*_DESCRIPTIONS, "added_tokens.json")]
    configs = (read_first([folder], name) for name in ("tokenizer_config.json", "config.json"))
    kind = next(filter(None, (config.get("tokenizer_class") for config in configs)), None)
    names = [path.name for path in vocabulary]
    is_gpt2s = "vocab.json" in names
    if kind is None and not is_gpt2s:
        raise CheckpointError(
            f"{folder} has {some(names)}, but does not say which tokenizer reads it. Set "
            'tokenizer_class in its tokenizer_config.json, for example to "T5Tokenizer"'
        )
    try:
        with tempfile.TemporaryDirectory() as together:  # A remote folder's files are cached apart.
            for file in filter(None, [*vocabulary, *optional]):
                shutil.copy(file, together)
            config = GPT2Config.from_dict({"tokenizer_class": kind})  # None means GPT-2's class.
            loaded = AutoTokenizer.from_pretrained(
                together, config=config, local_files_only=True, trust_remote_code=False
            )
        # Given none of the files that its class reads, transformers makes an empty tokenizer.
        if not is_gpt2s and set(names).isdisjoint(loaded.vocab_files_names.values()):
            raise ValueError(f"{type(loaded).__name__} does not read {some(names)}")
        spec: dict[str, Any] = json.loads(loaded.backend_tokenizer.to_str())
    except Exception as error:
        raise CheckpointError(
            f"The tokenizer in {folder} cannot be read ({first_line(error)}). {_ADVICE}"
        ) from None
    return spec


def _fit(spec: dict[str, Any], rows: int, path: Path) -> None:
    """Drop added tokens that have no embedding row. Raise if ordinary tokens have none."""
    added = spec.get("added_tokens") or []
    beyond = [token["content"] for token in added if token["id"] >= rows]
    spec["added_tokens"] = [token for token in added if token["id"] < rows]
    vocabulary = spec["model"]["vocab"]
    if isinstance(vocabulary, dict):
        for name in beyond:
            vocabulary.pop(name, None)
    size = max(vocabulary.values()) + 1 if isinstance(vocabulary, dict) else len(vocabulary)
    if size > rows:
        raise CheckpointError(f"{path} has more tokens than the model's {rows}. {_ADVICE}")
    if lost := [name for name in beyond if not name.startswith(SPARE_ROW.partition("{")[0])]:
        logger.warning("The model has no rows for %s in %s: read as plain text", some(lost), path)


def _end_token(tokenizer: tokenizers.Tokenizer, config: ModelConfig, folder: Folder) -> int:
    """Return the config's `eos_token_id`, or the tokenizer's end token if that id is wrong.

    The id is wrong if it names no token, or if `is_leftover_end` finds it meant for another
    tokenizer.
    """
    configured = config.eos_token_id
    added = tokenizer.get_added_tokens_decoder()
    if configured in added:
        return configured
    known = 0 <= configured < 1 << 32 and tokenizer.id_to_token(configured) is not None
    if known and not is_leftover_end(configured, added):
        return configured
    # An id that has an embedding row but no token stays a further end token, so it gets no warning.
    passed_over = known or configured >= config.vocab_size
    for name in (*_declared_ends(folder), *_USUAL_ENDS):
        if (token := tokenizer.token_to_id(name)) is not None:
            if passed_over and token != configured:
                logger.warning("The end token is %s (%d), not %d", name, token, configured)
            return int(token)
    if known:
        return configured
    raise CheckpointError(
        f"Neither the config nor the tokenizer in {folder} names an end token that the model has. "
        "Set eos_token_id in config.json, or eos_token in tokenizer_config.json"
    )


def _declared_ends(folder: Folder) -> list[str]:
    paths = filter(None, map(folder.find_optional, _DESCRIPTIONS))
    ends = (read_json(path).get("eos_token") for path in paths)
    names = (end.get("content") if isinstance(end, dict) else end for end in ends)
    return [name for name in names if isinstance(name, str)]
