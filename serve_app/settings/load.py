"""Reads settings from text: builder arguments, flags and GPTJ_* variables."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import Field, fields
from types import NoneType
from typing import Any, TypeVar, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from serve_app.settings.api import ApiSettings
from serve_app.settings.deployment import DeploymentSettings
from serve_app.settings.engine import EngineSettings
from serve_app.settings.group import SettingsGroup, refuse_unknown

PREFIX = "GPTJ_"
Group = TypeVar("Group", bound=SettingsGroup)


def all_groups() -> list[type[SettingsGroup]]:
    return [EngineSettings, ApiSettings, DeploymentSettings]


def load_settings(groups: Sequence[type[SettingsGroup]], given: Mapping[str, Any]) -> list[Any]:
    """An instance of each group, from `given`, else the environment, else the defaults."""
    refuse_unknown(given, _names(groups))
    variables = {name: value for name, value in os.environ.items() if name.startswith(PREFIX)}
    known = {PREFIX + name.upper(): name for name in _names([*all_groups(), *groups])}
    variables = {n: value for n, value in variables.items() if not _set_by_kubernetes(n, variables)}
    refuse_unknown(variables, known)
    # An empty variable counts as unset, but an empty secret is a mistake that must not pass.
    secrets = {f.name for group in groups for f in fields(group) if f.metadata["secret"]}
    values = {known[n]: value for n, value in variables.items() if value or known[n] in secrets}
    values.update(given)
    return [
        group(**coerce(group, {name: values[name] for name in _names([group]) if name in values}))
        for group in groups
    ]


def load_group(group: type[Group], given: Mapping[str, Any]) -> Group:
    loaded: Group = load_settings([group], given)[0]
    return loaded


def coerce(owner: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """Convert to a dataclass's field types. What will not convert is left for its own checks."""
    declared = {field.name: field for field in fields(owner)}
    refuse_unknown(given, declared)
    lists_of_names = issubclass(owner, SettingsGroup)
    return {name: _convert(value, declared[name], lists_of_names) for name, value in given.items()}


def _convert(value: Any, field: Field[Any], split_commas: bool) -> Any:
    kinds: tuple[Any, ...] = (field.type, *get_args(field.type))
    origins = {get_origin(kind) for kind in kinds}
    if tuple in origins:
        return _as_tuple(value, split_commas)
    if isinstance(value, str) and dict in origins:
        value = _as_json(value)
    if not isinstance(value, str | dict):
        return value
    if str in kinds:
        number = int in kinds and isinstance(value, str) and value.isdecimal()
        return int(str(value)) if number else value
    if NoneType in kinds and str(value).lower() in ("none", "null"):
        return None
    with suppress(ValidationError):
        annotation: Any = field.type
        return TypeAdapter(annotation).validate_python(value)
    return value


def _as_tuple(value: Any, split_commas: bool) -> Any:
    if isinstance(value, list | tuple):
        parts = [_as_tuple(item, split_commas) for item in value]
        return tuple(item for part in parts for item in (part if type(part) is tuple else [part]))
    if not isinstance(value, str):
        return value
    if not split_commas:
        return (value,)
    if isinstance(listed := _as_json(value), list):
        return tuple(listed)
    return tuple(filter(None, map(str.strip, value.split(","))))


def _as_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _names(groups: Sequence[type[SettingsGroup]]) -> list[str]:
    return [field.name for group in groups for field in fields(group)]


def _set_by_kubernetes(name: str, variables: Mapping[str, str]) -> bool:
    """A Service called gptj-x puts GPTJ_X_SERVICE_HOST, GPTJ_X_PORT and the like in every pod."""
    services = [v.removesuffix("SERVICE_HOST") for v in variables if v.endswith("_SERVICE_HOST")]
    return any(name.startswith((f"{stem}SERVICE_", f"{stem}PORT")) for stem in services)
