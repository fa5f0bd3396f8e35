"""Reads a checkpoint's end tokens, and the sampling defaults in its generation_config.json."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from serve_app.checkpoints.formats.files import read_json
from serve_app.checkpoints.sources.folders import Folder
from serve_app.errors import CheckpointError, RequestError
from serve_app.model.config import GPTJ_6B
from serve_app.protocol.options import SAMPLING_OPTIONS, Options

GENERATION_FILE = "generation_config.json"


@dataclass(frozen=True)
class GenerationConfig:
    """A checkpoint's end tokens and its defaults for sampling."""

    values: dict[str, Any] = field(default_factory=dict)
    """The content of generation_config.json, without any invalid end token."""
    end_tokens: tuple[int, ...] = ()
    """The end tokens in generation_config.json."""
    configured_ends: tuple[int, ...] = ()
    """The end tokens in config.json."""

    def defaults(self) -> dict[str, float]:
        """Return the file's sampling options that differ from our own defaults."""
        given = {name: self.values.get(name) for name in SAMPLING_OPTIONS}
        if self.values.get("do_sample") is False:
            given["temperature"] = 0
        try:
            options = Options.of(given)
        except RequestError as error:
            raise CheckpointError(
                f"In {GENERATION_FILE}, {error}. Correct it, or set generation_defaults=false"
            ) from None
        return options.model_dump(exclude_defaults=True)


def read_generation(
    folders: Sequence[Folder], added: Collection[int], rows: int
) -> GenerationConfig:
    """Read generation_config.json and config.json, each from the first folder that has it.

    `added` are the ids of the tokenizer's added tokens, and `rows` is the vocabulary size. An end
    token is dropped if it is out of range, or if `is_leftover_end` says so.
    """
    values, config = (read_first(folders, name) for name in (GENERATION_FILE, "config.json"))
    ends, configured = (_ends(one, added, rows) for one in (values, config))
    if "eos_token_id" in values:
        values["eos_token_id"] = list(ends)
    return GenerationConfig(values, ends, configured)


def read_first(folders: Sequence[Folder], name: str) -> dict[str, Any]:
    """Return the JSON file `name` from the first folder that has it, or an empty dict."""
    path = next(filter(None, (folder.find_optional(name) for folder in folders)), None)
    return read_json(path) if path else {}


def _ends(values: dict[str, Any], added: Collection[int], rows: int) -> tuple[int, ...]:
    given = values.get("eos_token_id")
    listed = given if isinstance(given, list) else [given]
    ends = [token for token in listed if type(token) is int and 0 <= token < rows]
    return tuple(dict.fromkeys(token for token in ends if not is_leftover_end(token, added)))


def is_leftover_end(token: int, added: Collection[int]) -> bool:
    """Return whether a config's `eos_token_id` belongs to another tokenizer, and is to be ignored.

    `added` are the ids of this tokenizer's added tokens. Two cases are known. Fine-tunes with their
    own tokenizer often keep GPT-J's 50256, which is then an ordinary token. CodeGen's first configs
    have 2, which in GPT-2's tokenizer is `#`.
    """
    gpt2s = GPTJ_6B.eos_token_id
    return token not in added and (token == gpt2s or (token == 2 and gpt2s in added))
