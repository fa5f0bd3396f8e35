"""Runs code on the head node, whose files and environment variables the settings refer to."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import ray

from serve_app.cluster.ray_compat import HEAD_RESOURCE, application_being_built
from serve_app.settings.load import PREFIX

T = TypeVar("T")

# Ray options that place a task or actor on the head, which the autoscaler never removes. They
# reserve no CPU, since on a 2-core machine the engine needs both.
ON_THE_HEAD: dict[str, Any] = {"num_cpus": 0, "resources": {HEAD_RESOURCE: 0.001}}


def is_head() -> bool:
    here = ray.get_runtime_context().get_node_id()
    return any(
        node["NodeID"] == here and HEAD_RESOURCE in node["Resources"] for node in ray.nodes()
    )


def run_on_head(function: Callable[..., T], *arguments: object) -> T:
    result: T = ray.get(ray.remote(function).options(**ON_THE_HEAD).remote(*arguments))
    return result


def head_settings() -> dict[str, str]:
    """Return the head node's GPTJ_* environment variables."""
    return run_on_head(_own_settings)


def adopt_settings_if_built_elsewhere() -> None:
    """Take the head's GPTJ_* variables, if Serve is building a config file on another node."""
    if application_being_built() and not is_head():
        os.environ.update(head_settings() | os.environ)


def _own_settings() -> dict[str, str]:
    return {name: text for name, text in os.environ.items() if name.startswith(PREFIX)}
