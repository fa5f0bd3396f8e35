"""Reads settings from text: builder arguments, flags and GPTJ_* variables."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar, get_origin

from pydantic_settings import EnvSettingsSource

from serve_app.settings.api import ApiSettings
from serve_app.settings.declared import Declared
from serve_app.settings.deployment import DeploymentSettings
from serve_app.settings.engine import EngineSettings

PREFIX = "GPTJ_"
GROUPS = (EngineSettings, ApiSettings, DeploymentSettings)
Group = TypeVar("Group", bound=Declared)


def load_settings(given: Mapping[str, Any]) -> list[Any]:
    """Return an instance of each of the `GROUPS`, in order."""
    Declared.refuse_unknown(given, [name for group in GROUPS for name in group.model_fields])
    return [load_group(g, {n: given[n] for n in given if n in g.model_fields}) for g in GROUPS]


def load_group(group: type[Group], given: Mapping[str, Any]) -> Group:
    """Build one group of settings from `given`, else the environment, else the defaults."""
    ours = [name for name in os.environ if name.startswith(PREFIX) and not _set_by_kubernetes(name)]
    Declared.refuse_unknown(ours, [PREFIX + n.upper() for g in GROUPS for n in g.model_fields])
    fields = group.model_fields
    source = _Variables(group, env_prefix=PREFIX)  # type: ignore[arg-type]
    # An empty variable counts as unset, but an empty secret is a mistake that must not pass.
    values = {
        name: text
        for name, text in source().items()
        if PREFIX + name.upper() in ours and (text or not fields[name].repr)
    } | dict(given)
    lists = {
        name for name in values.keys() & fields if get_origin(fields[name].annotation) is tuple
    }
    return group(**group.from_text(values | {name: _listed(values[name]) for name in lists}))


class _Variables(EnvSettingsSource):
    def prepare_field_value(
        self, field_name: str, field: Any, value: Any, value_is_complex: bool
    ) -> Any:
        return value  # Keep the text, which is then parsed like a flag's.


def _listed(value: Any) -> Any:
    """Parse a JSON list or comma-separated text, or several of those from a repeated flag."""
    if isinstance(value, list | tuple):
        items: list[Any] = []
        for part in value:
            items += _listed(part) if isinstance(part, str) else [part]
        return items
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        if isinstance(listed := json.loads(value), list):
            return listed
    return list(filter(None, map(str.strip, value.split(","))))


def _set_by_kubernetes(name: str) -> bool:
    """Return whether Kubernetes set this GPTJ_* variable, so that it is not a setting.

    A Service called gptj-x puts GPTJ_X_SERVICE_HOST, GPTJ_X_PORT and the like in every pod.
    """
    services = [v.removesuffix("SERVICE_HOST") for v in os.environ if v.endswith("_SERVICE_HOST")]
    return any(name.startswith((f"{stem}SERVICE_", f"{stem}PORT")) for stem in services)
