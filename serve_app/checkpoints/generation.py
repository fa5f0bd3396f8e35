"""How a checkpoint wants to generate: its end tokens, and its generation_config.json."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import tokenizers

from serve_app.checkpoints.formats.files import read_json
from serve_app.checkpoints.sources.folders import Folder
from serve_app.errors import CheckpointError, RequestError
from serve_app.model.config import GPTJ_6B
from serve_app.protocol.options import SAMPLING_OPTIONS, Options

logger = logging.getLogger(__name__)

GENERATION_FILE = "generation_config.json"


@dataclass(frozen=True)
class GenerationConfig:
    values: dict[str, Any] = field(default_factory=dict)
    """The file, less any end token that cannot be meant."""
    end_tokens: tuple[int, ...] = ()
    """Its own."""
    configured_ends: tuple[int, ...] = ()
    """Those of config.json."""

    def sampling(self) -> dict[str, Any]:
        """Those of its options that we have too, unless they are our defaults anyway."""
        given = {name: self.values.get(name) for name in SAMPLING_OPTIONS}
        if self.values.get("do_sample") is False:
            given["temperature"] = 0
        defaults = Options.model_fields
        return {n: value for n, value in given.items() if value not in (None, defaults[n].default)}

    def defaults(self, wanted: bool) -> dict[str, float]:
        if (sampling := self.sampling()) and not wanted:
            shown = ", ".join(f"{name}={value!a:.20}" for name, value in sampling.items())
            logger.warning(
                "%s has %s: generation_defaults=true would use that", GENERATION_FILE, shown
            )
        try:
            return dict(Options.of(sampling).model_dump(exclude_unset=True)) if wanted else {}
        except RequestError as error:
            raise CheckpointError(f"In {GENERATION_FILE}, {error}") from None


def read_generation(folders: Iterable[Folder], tokenizer_json: str, rows: int) -> GenerationConfig:
    """Each file from the first of these folders that has it."""
    folders = list(folders)
    values, config = (_read(folders, name) for name in (GENERATION_FILE, "config.json"))
    ends, configured = (_ends(one, tokenizer_json, rows) for one in (values, config))
    if "eos_token_id" in values:
        values["eos_token_id"] = list(ends)
    return GenerationConfig(values, ends, configured)


def _read(folders: list[Folder], name: str) -> dict[str, Any]:
    path = next(filter(None, (folder.find_optional(name) for folder in folders)), None)
    try:
        return read_json(path) if path else {}
    except CheckpointError as error:
        logger.warning("Its end tokens and options are passed over: %s", error)
        return {}


def _ends(values: dict[str, Any], tokenizer_json: str, rows: int) -> tuple[int, ...]:
    given = values.get("eos_token_id")
    listed = given if isinstance(given, list) else [given]
    ends = [token for token in listed if type(token) is int and 0 <= token < rows]
    # Fine-tunes with their own tokenizer often keep GPT-J's, by then an ordinary word.
    if (stale := GPTJ_6B.eos_token_id) in ends:
        added = tokenizers.Tokenizer.from_str(tokenizer_json).get_added_tokens_decoder()
        ends = [token for token in ends if token != stale or token in added]
    return tuple(dict.fromkeys(ends))
