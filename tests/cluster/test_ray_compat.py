"""Fails by name when an upgrade of Ray moves something that `ray_compat` relies on."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import ray

from serve_app.cluster import ray_compat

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


def test_ray_still_knows_each_variable_and_option():
    root = Path(ray.__file__).parent
    files = [
        *root.glob("_[pc]*/**/*.py"),
        *root.glob("serve/_private/*.py"),
        *root.glob("_raylet.*so"),
    ]
    text = b"".join(path.read_bytes() for path in files)
    variables = re.findall(r'"RAY_(\w+)"', inspect.getsource(ray_compat))
    assert len(variables) > 10
    words = [*variables, ray_compat.METRICS_PORT, ray_compat.HEAD_RESOURCE.removeprefix("node:")]
    assert [word for word in words if word.encode() not in text] == []
