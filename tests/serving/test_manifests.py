"""cluster.yaml, the RayService and the Dockerfile, checked with no cloud and no Docker."""

import json
import re
import shlex
import subprocess

import pytest
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.scripts.scripts import start as ray_start
from ray.serve.schema import ServeDeploySchema

from serve_app.cluster.ray_compat import HAPROXY_VARIABLES, SERVE_VARIABLES
from serve_app.cluster.sizing import size_replicas
from serve_app.settings.load import load_settings
from tests.serving import manifests
from tests.serving.manifests import ROOT

GPTJ_BYTES = 12.2e9
RAY_VERSION = re.search(r"^ray==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]


@pytest.fixture
def settings_from(monkeypatch):
    def load(assignments, given=None):
        for assignment in assignments:
            monkeypatch.setenv(*assignment.split("=", 1))
        return load_settings(given or {})

    return load


def start_flags(commands):
    """As Ray's own command line parses them."""
    words = shlex.split(commands[-1].rpartition("ray start")[2])
    return ray_start.make_context("start", words).params


def test_the_cluster_file_is_valid_and_opens_only_ssh():
    config = prepare_config(manifests.cluster())
    validate_config(config)
    # Given no security group, the launcher makes one for SSH and traffic within the cluster.
    assert "securitygroup" not in json.dumps(config).lower().replace("_", "")
    assert config["auth_mode"] == "token"
    assert config["docker"]["image"].startswith(f"rayproject/ray:{RAY_VERSION}-")
    for command in config["head_setup_commands"] + config["head_start_ray_commands"]:
        subprocess.run(["bash", "-n", "-c", command], check=True)


def test_the_cluster_head_holds_the_weights_and_workers_start_from_zero(settings_from):
    config = manifests.cluster()
    head = config["available_node_types"].pop(config["head_node_type"])
    [worker] = config["available_node_types"].values()
    flags = start_flags(config["head_start_ray_commands"])
    assert flags["object_store_memory"] > GPTJ_BYTES
    assert flags["dashboard_host"] in ("127.0.0.1", "localhost")
    assert start_flags(config["worker_start_ray_commands"])["address"] == "$RAY_HEAD_IP:6379"
    assert head["node_config"]["BlockDeviceMappings"][0]["Ebs"]["VolumeSize"] >= 150
    assert "GPU" not in head["resources"] and worker["min_workers"] == 0

    options = config["docker"]["run_options"]
    engine, _, deployment = settings_from(o.removeprefix("--env ") for o in options if "GPTJ_" in o)
    assert (engine.model, engine.device) == ("EleutherAI/gpt-j-6b", "cuda")
    size = size_replicas(engine, deployment, [worker["resources"]] * worker["max_workers"])
    assert (deployment.min_replicas, size.gpus) == (0, 1)
    assert size.max_replicas == worker["max_workers"] == config["max_workers"]


def test_the_ray_service(settings_from):
    service = manifests.ray_service()
    assert (service["apiVersion"], service["kind"]) == ("ray.io/v1", "RayService")
    config = ServeDeploySchema.model_validate(manifests.serve_config())
    [application] = config.applications
    assert application.import_path == "serve_app:app"
    assert config.controller_options.runtime_env["env_vars"] == SERVE_VARIABLES | HAPROXY_VARIABLES
    engine, _, deployment = settings_from([], application.args)
    assert (engine.model, engine.device) == ("EleutherAI/gpt-j-6b", "cuda")

    cluster = service["spec"]["rayClusterConfig"]
    assert cluster["rayVersion"] == RAY_VERSION and cluster["enableInTreeAutoscaling"]
    head, [workers] = cluster["headGroupSpec"], cluster["workerGroupSpecs"]
    for group in (head, workers):
        flags = [f"--{name}={value}" for name, value in group["rayStartParams"].items()]
        ray_start.make_context("start", flags)
    assert int(head["rayStartParams"]["object-store-memory"]) > GPTJ_BYTES
    [head_container] = head["template"]["spec"]["containers"]
    assert {"name": "serve", "containerPort": config.http_options.port} in head_container["ports"]
    [container] = workers["template"]["spec"]["containers"]
    assert container["image"] == head_container["image"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert (workers["minReplicas"], workers["maxReplicas"]) == (0, deployment.max_replicas)


def test_the_dockerfile(settings_from):
    steps = manifests.dockerfile()
    last = dict(steps)
    assert steps[0][0] == "FROM"
    for instruction, rest in steps:
        if instruction == "RUN":
            subprocess.run(["sh", "-n", "-c", rest], check=True)
        if instruction == "COPY":
            assert all((ROOT / source).exists() for source in rest.split()[:-1])
    assert int(last["USER"]) > 0
    variables = [word for name, rest in steps if name == "ENV" for word in shlex.split(rest)]
    engine, _, deployment = settings_from(word for word in variables if word.startswith("GPTJ_"))
    assert (engine.device, deployment.host, deployment.port) == ("cuda", "0.0.0.0", 8080)
    assert last["EXPOSE"] == "8080" and "/health" in last["HEALTHCHECK"]
    assert f"XDG_CACHE_HOME={last['VOLUME']}" in variables
    # In this form the server is the process that Docker's SIGTERM reaches.
    assert json.loads(last["CMD"]) == ["gptj", "serve"]
