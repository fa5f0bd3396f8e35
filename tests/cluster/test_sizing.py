import os
import sys

import pytest

from serve_app.cluster.connection import planned_nodes
from serve_app.cluster.sizing import (
    Size,
    as_wished,
    ingresses_for,
    left_free,
    size_replicas,
    with_nodes_to_come,
)
from serve_app.errors import SettingsError
from serve_app.settings.deployment import DeploymentSettings
from serve_app.settings.engine import EngineSettings
from tests.serving import manifests

HEAD = {"CPU": 0}
T4 = {"CPU": 4, "GPU": 1}
BIG = {"CPU": 48, "GPU": 4}


def size(nodes, device, tensor_parallel=1, **deployment):
    engine = EngineSettings(device=device, tensor_parallel=tensor_parallel)
    return size_replicas(engine, DeploymentSettings(**deployment), nodes)


def test_cpu_replicas_share_out_the_cores():
    assert size([{"CPU": 8}], "cpu") == Size(8, 0, 1)
    assert size([HEAD, {"CPU": 8}, {"CPU": 16}], "cpu") == Size(8, 0, 2, per_node=2)
    assert size([{"CPU": 2}], "cpu", min_replicas=2) == Size(1, 0, 2, per_node=2)
    assert size([{"CPU": 2}], "cpu", max_replicas=3) == Size(0.66, 0, 3, per_node=3)
    assert size([{"CPU": 2}], "cpu", tensor_parallel=2) == Size(1.99, 0, 1)


def test_gpu_replicas_take_one_each():
    assert size([HEAD, T4, BIG], "cuda") == Size(1, 1, 5)
    assert size([BIG], "cuda", tensor_parallel=2) == Size(1, 1, 2)
    assert size([{"CPU": 2, "GPU": 4}], "cuda") == Size(0.5, 1, 4)


def test_only_the_missing_nodes_are_assumed_to_come():
    engine = EngineSettings(device="cuda", tensor_parallel=2)
    three, pair = DeploymentSettings(min_replicas=3), {"CPU": 2, "GPU": 2}
    assert with_nodes_to_come(engine, three, [HEAD]) == [pair] * 3
    assert with_nodes_to_come(engine, three, [HEAD, BIG]) == [BIG, pair]
    assert with_nodes_to_come(engine, three, [HEAD, BIG, BIG]) == [BIG, BIG]


@pytest.mark.parametrize(
    ("nodes", "device", "settings", "message"),
    [
        ([{"CPU": 8}], "cuda", {"min_replicas": 0}, "Ray sees 0"),
        ([BIG], "cuda", {"tensor_parallel": 2, "min_replicas": 3}, "needs 6 GPU"),
        ([T4], "cuda", {"cpus_per_replica": 5}, "room for 0"),
        ([{"CPU": 2}], "cpu", {"cpus_per_replica": 2, "min_replicas": 2}, "room for 1"),
        ([HEAD], "cpu", {}, "node with CPUs"),
        ([T4], "cpu", {"min_replicas": 2, "max_replicas": 1}, "at least min_replicas"),
    ],
)
def test_what_ray_would_wait_for_for_ever_is_refused(nodes, device, settings, message):
    with pytest.raises(SettingsError, match=message):
        size(nodes, device, **settings)


def test_a_cluster_file_tells_of_the_gpus_that_are_not_there_yet():
    config = manifests.cluster()
    assert planned_nodes(config) == [{"CPU": 4}] + [{"CPU": 4, "GPU": 1}] * 4
    config["available_node_types"]["small"] = {"resources": {"CPU": 8}}
    assert planned_nodes(config | {"max_workers": 5})[-2:] == [{"CPU": 4, "GPU": 1}, {"CPU": 8}]
    assert planned_nodes(config | {"max_workers": 0}) == [{"CPU": 4}]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux divides a port's connections")
def test_ingresses_grow_with_the_replicas_up_to_the_cores(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    assert [ingresses_for(replicas) for replicas in (1, 4, 5, 100)] == [1, 1, 2, 16]


def test_what_others_hold_is_taken_from_the_node_that_holds_it():
    nodes = [{"CPU": 4}, {"CPU": 8, "GPU": 2}, {"CPU": 8, "GPU": 2}]
    in_use = [{"CPU": (4, 0), "GPU": (0, 0)}, {"CPU": (8, 1), "GPU": (2, 2)}]
    free = left_free(nodes, in_use)
    assert free == [{"CPU": 7, "GPU": 0}, {"CPU": 4}, {"CPU": 8, "GPU": 2}]
    assert (
        size_replicas(EngineSettings(device="cuda"), DeploymentSettings(), free).max_replicas == 2
    )


def test_wishes_narrow_the_nodes_or_say_what_is_missing():
    wanted = {"GPU": 1, "accelerator_type:L4": 1, "pool=a": 1}
    settings = DeploymentSettings(accelerator_type="L4", node_labels=("pool=a",))
    others = [{"GPU": 1, "accelerator_type:T4": 1, "pool=a": 1}]
    assert as_wished(settings, [*others, wanted], more_may_come=False) == [wanted]
    assert as_wished(settings, others, more_may_come=True) == others
    with pytest.raises(SettingsError, match="no node has accelerator_type:L4 and pool=a"):
        as_wished(settings, others, more_may_come=False)
    with pytest.raises(SettingsError, match="replica_resources: must be NAME=AMOUNT"):
        DeploymentSettings(replica_resources=("GPU=1",))
