"""Fails when an upgrade of Ray moves or changes something that `ray_compat` relies on.

docs/design.md names the tests of whole deployments that cover the rest.
"""

import inspect
import json
import os
import pkgutil
import subprocess
import sys

import pytest

from benchmarks.harness.private_ray import private_ray
from serve_app.cluster.ray_compat import (
    HAPROXY_VARIABLES,
    LOCAL_SERVE_VARIABLES,
    LOCAL_VARIABLES,
    SERVE_VARIABLES,
)

PARAMETERS = {
    "ray._private.services:get_ray_address_from_environment": ["addr", "temp_dir"],
    "ray._private.node:Node.start_monitor": [],
    "ray._private.services:start_api_server": [],
    "ray._private.services:start_ray_process": ["command"],
    "ray._private.state:actors": ["job_id"],
    "ray._private.state:state._connect_and_get_accessor": [],
    "ray._private.utils:estimate_available_memory": [],
    "ray._private.utils:resolve_object_store_memory": ["available_memory_bytes"],
    "ray.dashboard.modules.dashboard_sdk:parse_runtime_env_args": ["runtime_env_json"],
    "ray.experimental.internal_kv:_internal_kv_get": ["namespace"],
    "ray.experimental.internal_kv:_internal_kv_put": ["namespace"],
    "ray.serve._private.replica:add_port_to_grpc_server": [],
    "ray.serve._private.common:RequestMetadata": ["request_id", "call_method", "is_streaming"],
    "ray.serve.request_router:RunningReplica.try_send_request": ["pr", "with_rejection"],
    "ray.serve.request_router:RequestRouter.update_replicas": ["replicas"],
    "ray._private.state:jobs": [],
    "ray._private.state:available_resources_per_node": [],
    "ray.serve.context:_get_global_client": ["raise_if_no_controller_running"],
    "ray.serve._private.build_app:build_app": ["app", "name"],
    "ray.dag.py_obj_scanner:_PyObjScanner": ["source_type"],
    "ray.serve._private.common:DeploymentID": ["name", "app_name"],
    "ray.serve._private.controller:ServeController.get_serve_instance_details": [],
    "ray.serve._private.controller:ServeController.get_http_config": [],
    "ray.serve._private.controller:ServeController.get_deployment_config": ["deployment_id"],
    "ray.serve._private.application_state:build_serve_application._function": ["name"],
    "ray.serve._private.config:DeploymentConfig": ["version"],
    "ray.serve:delete": ["_blocking"],
    "ray.serve.scripts:run.callback": [
        *("config_or_import_path", "runtime_env", "runtime_env_json", "working_dir"),
        *("name", "address", "metrics_export_port", "route_prefix", "blocking"),
    ],
    "ray.util.scheduling_strategies:NodeAffinitySchedulingStrategy": ["_spill_on_unavailable"],
}
VALUES = [
    "ray._private.ray_logging:RAY_DEDUP_LOGS",
    "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
    "ray._private.ray_constants:ENABLE_RAY_CLUSTERS_ENV_VAR",
    "ray._private.ray_constants:SETUP_WORKER_FILENAME",
    "ray._private.worker:global_worker.mode",
    "ray.core.generated.common_pb2:NODE_OUT_OF_MEMORY",
    "ray.data._internal.execution.operators.map_operator:MapOperator._data_context_ref",
    "ray.data._internal.execution.operators.map_operator:MapOperator._map_transformer_ref",
    "ray.data._internal.execution.streaming_executor_state:WAIT_FOR_TASK_COMPLETION_TIMEOUT_S",
]


@pytest.mark.parametrize("name", [*PARAMETERS, *VALUES])
def test_a_private_name_is_still_there(name):
    found = pkgutil.resolve_name(name)
    if name in PARAMETERS:
        assert set(PARAMETERS[name]) <= inspect.signature(found).parameters.keys()


ALL_VARIABLES = LOCAL_VARIABLES | LOCAL_SERVE_VARIABLES | SERVE_VARIABLES | HAPROXY_VARIABLES
READ_SERVES_CONSTANTS = """
import json
from ray.serve._private import constants
print(json.dumps({name: repr(value) for name, value in vars(constants).items() if name.isupper()}))
"""
SET_CORE_CONFIG = "import ray, sys; ray._config.initialize(sys.argv[1].encode())"


def python(script, *arguments, **variables):
    """Run a script in a new process, because Ray reads its variables on import. No Ray is
    started.
    """
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.slow
def test_each_of_serves_variables_changes_its_setting():
    ours = {name: text for name, text in ALL_VARIABLES.items() if name.startswith("RAY_SERVE_")}
    usual, changed = (json.loads(python(READ_SERVES_CONSTANTS, **env).stdout) for env in ({}, ours))
    names = {name if name in usual else name.removeprefix("RAY_SERVE_") for name in ours}
    assert [name for name in names if usual[name] == changed[name]] == []


@pytest.mark.slow
def test_rays_core_has_each_setting_that_a_variable_names():
    """Ray ignores an unknown variable, but an unknown setting in its JSON config is fatal."""
    ours = {
        name.removeprefix("RAY_"): int(text)
        for name, text in ALL_VARIABLES.items()
        if not name.isupper()
    }
    switches = ("event_stats", "prestart_worker_first_driver", "enable_worker_prestart")
    ours |= {name: bool(ours[name]) for name in switches}
    assert python(SET_CORE_CONFIG, json.dumps(ours)).returncode == 0
    assert python(SET_CORE_CONFIG, json.dumps(ours | {"no_such_setting": 1})).returncode != 0


PROBE_A_LOCAL_RAY = """
import json, os, psutil, ray
from serve_app.cluster import head, ray_compat
from serve_app.cluster.connection import connect

connect("local", num_cpus=1)
ray_compat.put_note("key", "text")
here = ray.get_runtime_context()
titles = [" ".join(child.cmdline()[:3]) for child in psutil.Process().children(recursive=True)]
[raylet] = [child for child in psutil.Process().children() if child.name() == "raylet"]
node = ray._private.worker._global_node
print(json.dumps({
    "niceness": head.run_on_head(lambda: os.nice(0)) - os.nice(0),
    "note in a worker": head.run_on_head(ray_compat.get_note, "key"),
    "is a driver": [ray_compat.is_driver(), head.run_on_head(ray_compat.is_driver)],
    "jobs": [ray_compat.job_is_running(here.get_job_id()), ray_compat.job_is_running("ffffffff")],
    "free cores": ray_compat.free_resources()[here.get_node_id()]["CPU"],
    "address": ray.util.get_node_ip_address(),
    "dashboard or autoscaler": [t for t in titles if "dashboard.py" in t or "/monitor.py" in t],
    "starts workers our way": ray_compat.WORKER_START in " ".join(raylet.cmdline()),
    "log rotation": [node.max_bytes, node.backup_count],
    "memory kills": [ray_compat.memory_kills(anyones=True), ray_compat.memory_kills(anyones=False)],
}))
"""


@pytest.mark.ray
def test_a_local_ray_does_what_the_patches_and_variables_ask():
    with private_ray() as env:
        printed = subprocess.check_output([sys.executable, "-c", PROBE_A_LOCAL_RAY], env=env)
    assert json.loads(printed.splitlines()[-1]) == {
        "niceness": 0,
        "note in a worker": "text",
        "is a driver": [True, False],
        "jobs": [True, False],
        "free cores": 1,
        "address": "127.0.0.1",
        "dashboard or autoscaler": [],
        "starts workers our way": True,
        "log rotation": [20_000_000, 2],
        "memory kills": [0, 0],
    }
