"""Reads and validates the fields of a JSON config."""

import json
import math
from pathlib import Path
from typing import Any, Literal, NoReturn

from serve_app.checkpoints.formats.files import read_json
from serve_app.errors import CheckpointError
from serve_app.model.config import MAX_POSITIONS, ModelConfig

UNKNOWN_TOKEN = -1
"""The placeholder for the end token until the tokenizer has been read."""
_MAX_LAYERS = 1024
_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")


class Fields:
    """A JSON config whose getters name the file and field when a value is wrong."""

    def __init__(self, values: dict[str, Any], where: object) -> None:
        self.values = values
        self.where = where

    @classmethod
    def read(cls, path: Path) -> "Fields":
        return cls(read_json(path), path)

    def get(self, key: str, default: Any = None) -> Any:
        """Return a field's value, or `default` if the field is missing or null."""
        value = self.values.get(key)
        return default if value is None else value

    def refuse(self, key: str, rule: str) -> NoReturn:
        shown = json.dumps(self.values[key])[:80] if key in self.values else "missing"
        raise CheckpointError(f"{key} in {self.where} is {shown}, but {rule}")

    def require(self, key: str, *allowed: object) -> None:
        """Raise unless a field has an allowed value. A missing field has the first of them."""
        if self.get(key, allowed[0]) not in allowed:
            self.refuse(key, f"only {' or '.join(map(json.dumps, allowed))} is supported")

    def number(self, key: str, default: float | None = None) -> float:
        """Return a field that must be a positive number."""
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.refuse(key, "it must be a positive number")
        return float(value)

    def count(self, key: str, default: int | None = None) -> int:
        """Return a field that must be a positive whole number."""
        value = self.number(key, default)
        if not value.is_integer():
            self.refuse(key, "it must be a whole number")
        return int(value)

    def section(self, key: str) -> "Fields":
        if not isinstance(self.get(key, {}), dict):
            self.refuse(key, "it must be a JSON object")
        return Fields(self.get(key, {}), self.where)

    def activation(self, key: str, default: str) -> Literal["gelu_tanh", "gelu"]:
        self.require(key, default, *sorted({"gelu", *_TANH_GELUS} - {default}))
        return "gelu_tanh" if self.get(key, default) in _TANH_GELUS else "gelu"

    def end_token(self) -> int:
        """Return `eos_token_id`, the first if it is a list, or UNKNOWN_TOKEN."""
        value = self.get("eos_token_id")
        first = value[0] if isinstance(value, list) and value else value
        return first if type(first) is int else UNKNOWN_TOKEN

    def checked(self, config: ModelConfig) -> ModelConfig:
        """Return `config`, or raise if its shape is impossible or beyond our limits."""
        if config.width % config.heads:
            problem = f"a width of {config.width} does not divide into {config.heads} heads"
        elif config.rotary_dim % 2 or not 0 < config.rotary_dim <= config.head_size:
            problem = (
                f"the rotary size {config.rotary_dim} must be even, and between 2 and the head "
                f"size {config.head_size}"
            )
        elif config.context > MAX_POSITIONS:
            problem = f"a context of {config.context} is beyond the limit of {MAX_POSITIONS}"
        elif config.layers > _MAX_LAYERS:
            problem = f"{config.layers} layers are beyond the limit of {_MAX_LAYERS}"
        else:
            return config
        raise CheckpointError(f"{self.where}: {problem}")
