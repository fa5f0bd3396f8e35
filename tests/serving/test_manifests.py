"""cluster.yaml, the RayService and the Dockerfile, checked with no cloud and no Docker."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.autoscaler.tags import NODE_KIND_HEAD, TAG_RAY_CLUSTER_NAME, TAG_RAY_NODE_KIND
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
    """Parse the flags of the last command, a `ray start`, with Ray's own parser."""
    words = shlex.split(commands[-1].rpartition("ray start")[2])
    return ray_start.make_context("start", words).params


def variables_of_a_command(config, home):
    """Return the GPTJ_ and HF_ variables that `ray exec` would see after `ray up` has run twice."""
    (home / "gptj-serve").symlink_to(ROOT)
    (home / "secrets").mkdir()
    (home / "secrets/secrets.env").write_text("HF_TOKEN=secret\n")
    (home / "secrets/api-keys").write_text("a-key\n")
    setup, env = config["head_setup_commands"][-1], {"HOME": home, "PATH": os.environ["PATH"]}
    found = subprocess.check_output(["bash", "-c", f"{setup}; {setup}; . ~/.bashrc; env"], env=env)
    assert len((home / ".bashrc").read_text().splitlines()) == 1
    return [line for line in found.decode().splitlines() if line.startswith(("GPTJ_", "HF_"))]


def test_the_cluster_file_is_valid_and_opens_only_ssh():
    config = prepare_config(manifests.cluster())
    validate_config(config)
    # Given no security group, the launcher makes one for SSH and traffic within the cluster.
    assert "securitygroup" not in json.dumps(config).lower().replace("_", "")
    assert config["auth_mode"] == "token"
    assert config["docker"]["image"].startswith(f"rayproject/ray:{RAY_VERSION}-")
    for command in config["head_setup_commands"] + config["head_start_ray_commands"]:
        subprocess.run(["bash", "-n", "-c", command], check=True)


def test_the_cluster_head_holds_the_weights_and_workers_start_from_zero(settings_from, tmp_path):
    config = manifests.cluster()
    head = config["available_node_types"].pop(config["head_node_type"])
    worker, spot = config["available_node_types"].values()
    assert spot["node_config"].pop("InstanceMarketOptions") == {"MarketType": "spot"}
    assert spot == worker | {"max_workers": 0}
    assert head["node_config"]["ImageId"].startswith("resolve:ssm:/aws/service/deeplearning/")
    flags = start_flags(config["head_start_ray_commands"])
    assert flags["object_store_memory"] > GPTJ_BYTES
    assert flags["dashboard_host"] in ("127.0.0.1", "localhost")
    assert start_flags(config["worker_start_ray_commands"])["address"] == "$RAY_HEAD_IP:6379"
    assert head["node_config"]["BlockDeviceMappings"][0]["Ebs"]["VolumeSize"] >= 150
    assert "GPU" not in head["resources"] and worker["min_workers"] == 0

    assert not any("GPTJ_" in option for option in config["docker"]["run_options"])
    engine, api, deployment = settings_from(variables_of_a_command(config, tmp_path))
    assert api.api_key_file == str(tmp_path / "secrets/api-keys")
    assert os.environ["HF_TOKEN"] == "secret" and engine.revision is None
    assert (engine.model, engine.device) == ("EleutherAI/gpt-j-6b", "cuda")
    size = size_replicas(engine, deployment, [worker["resources"]] * worker["max_workers"])
    assert (deployment.min_replicas, size.gpus) == (1, 1)
    assert size.max_replicas == worker["max_workers"] == config["max_workers"]


@pytest.mark.slow
def test_the_workers_image_needs_no_permission_that_the_head_lacks(tmp_path, monkeypatch):
    import boto3
    from moto import mock_aws

    config = prepare_config(manifests.cluster())
    given, written = tmp_path / "ray_bootstrap_config.yaml", tmp_path / "autoscaling.yaml"
    given.write_text(json.dumps(config))
    [command] = [line for line in config["head_setup_commands"] if "worker_image" in line]
    script, *paths = command.replace("~/gptj-serve", str(ROOT)).split()[1:]
    paths = [path.replace("~", str(tmp_path)) for path in paths]
    assert start_flags(config["head_start_ray_commands"])["autoscaling_config"].endswith(
        written.name
    )

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(sys, "argv", [script, *paths])
    with mock_aws():
        ec2 = boto3.client("ec2", region_name=config["provider"]["region"])
        for cluster, image in (("another", "ami-0bad"), (config["cluster_name"], "ami-0123")):
            tags = {TAG_RAY_CLUSTER_NAME: cluster, TAG_RAY_NODE_KIND: NODE_KIND_HEAD}
            tags = [{"Key": key, "Value": value} for key, value in tags.items()]
            tagged = [{"ResourceType": "instance", "Tags": tags}]
            ec2.run_instances(ImageId=image, MinCount=1, MaxCount=1, TagSpecifications=tagged)
        runpy.run_path(script, run_name="__main__")

    config = yaml.safe_load(written.read_text())
    validate_config(config)
    del config["available_node_types"][config["head_node_type"]]
    workers = config["available_node_types"].values()
    assert {worker["node_config"]["ImageId"] for worker in workers} == {"ami-0123"}


def test_the_ray_service(settings_from):
    service = manifests.ray_service()
    assert (service["apiVersion"], service["kind"]) == ("ray.io/v1", "RayService")
    config = ServeDeploySchema.model_validate(manifests.serve_config())
    [application] = config.applications
    assert application.import_path == "serve_app:app"
    assert config.controller_options.runtime_env["env_vars"] == SERVE_VARIABLES | HAPROXY_VARIABLES
    engine, _, deployment = settings_from([], application.args)
    assert (engine.model, engine.device) == ("EleutherAI/gpt-j-6b", "cuda")

    assert config.proxy_location == "HeadOnly" and engine.revision is None
    assert service["spec"]["rayClusterDeletionDelaySeconds"] > deployment.drain_timeout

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


def test_the_pods_and_what_goes_with_them_fit_kubernetes_schemas_and_each_other():
    from kubernetes_validate import validate

    found = manifests.resources() | manifests.resources("monitoring.yaml")
    cluster = found["RayService"]["spec"]["rayClusterConfig"]
    head = cluster["headGroupSpec"]["template"]
    pods = [head, *(group["template"] for group in cluster["workerGroupSpecs"])]
    pods = [{"apiVersion": "v1", "kind": "Pod"} | pod for pod in pods]
    for resource in [*pods, found["PodDisruptionBudget"]]:
        validate({"metadata": {}} | resource, "1.33", strict=True)

    labels = head["metadata"]["labels"] | {"ray.io/node-type": "head"}
    for kind in ("PodDisruptionBudget", "PodMonitor"):
        assert found[kind]["spec"]["selector"]["matchLabels"] == labels
    [cache, keys], [container] = head["spec"]["volumes"], head["spec"]["containers"]
    assert cache == {"name": "cache", "emptyDir": {}}  # A claim would need a storage class.
    [endpoint] = found["PodMonitor"]["spec"]["podMetricsEndpoints"]
    assert endpoint["port"] in [port["name"] for port in container["ports"]]
    [item], [_, mount] = keys["secret"]["items"], container["volumeMounts"]
    key = {"name": keys["secret"]["secretName"], "key": item["key"]}
    assert endpoint["authorization"]["credentials"] == key
    path = f"{mount['mountPath']}/{item['path']}"
    assert {"name": "GPTJ_API_KEY_FILE", "value": path} in container["env"]
    assert "subPath" not in mount  # With one, a rotated secret would not update the file.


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
