"""What every group of settings has in common."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any, Self, get_origin

from serve_app.errors import SettingsError
from serve_app.settings.fields import problems


@dataclass(frozen=True, kw_only=True)
class SettingsGroup:
    """Checks its `described` fields when it is made."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Settings as Python code writes them, with paths and lists."""
        declared = {field.name: field for field in fields(cls)}
        refuse_unknown(given, declared)
        values = {name: _plain(value) for name, value in given.items()}
        for name, value in values.items():
            if isinstance(value, str) and get_origin(declared[name].type) is tuple:
                values[name] = (value,)
        return cls(**values)

    def __post_init__(self) -> None:
        for name, problem in problems(self):
            raise SettingsError(f"{name}: {problem}")


def refuse_unknown(names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            near = get_close_matches(str(name), list(known), 1)
            hint = f"did you mean {near[0]}?" if near else f"choose from {', '.join(known)}"
            raise SettingsError(f"{name} is not a setting; {hint}")


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value
