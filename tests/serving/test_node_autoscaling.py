"""Ray's real autoscaler, adding and removing nodes that are processes on this machine."""

import json
import re
from contextlib import contextmanager, suppress

import psutil
import pytest
import yaml
from ray.autoscaler._private.fake_multi_node import node_provider

from benchmarks.harness.private_ray import free_port
from benchmarks.harness.server import wait_for
from serve_app.cluster.ray_compat import SERVE_VARIABLES
from tests.serving import faults
from tests.serving.calls import Stream, complete
from tests.serving.manifests import serve_config
from tests.serving.quiet import quiet_cluster

pytestmark = pytest.mark.ray

STORE_BYTES = 200 * 2**20
HEAD = node_provider.FAKE_HEAD_NODE_ID


def cluster_config(address):
    lists = "cluster_synced_files rsync_exclude rsync_filter initialization_commands setup_commands"
    lists += " head_setup_commands worker_setup_commands"
    lists += " head_start_ray_commands worker_start_ray_commands"
    worker = {"CPU": 1, "object_store_memory": STORE_BYTES}
    return {name: [] for name in lists.split()} | {
        "cluster_name": "test",
        "max_workers": 2,
        "idle_timeout_minutes": 0.03,
        "provider": {
            "type": "external",
            "module": f"{node_provider.__name__}.FakeMultiNodeProvider",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": True,
            "head_node_id": HEAD,
            "gcs_address": address,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": worker, "node_config": {}, "min_workers": 0, "max_workers": 2},
        },
        "auth": {},
        "file_mounts": {},
    }


@contextmanager
def autoscaling_service(folder, **settings):
    """Start a head with no CPUs and an autoscaler, and deploy the RayService's Serve config on
    it.
    """
    port, config = free_port(), serve_config()
    config["http_options"] = {"host": "127.0.0.1", "port": port}
    # Use Serve's Python proxy, as on a cluster where Serve was already running.
    config["controller_options"]["runtime_env"]["env_vars"] = SERVE_VARIABLES
    config["applications"][0] |= {"args": settings, "runtime_env": faults.RUNTIME_ENV}
    autoscaler = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_CLOUD_INSTANCE_ID": HEAD,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD,
    }
    ray_port = free_port()
    (folder / "cluster.yaml").write_text(json.dumps(cluster_config(f"127.0.0.1:{ray_port}")))
    (folder / "serve.yaml").write_text(yaml.safe_dump(config))
    flags = ("--num-cpus=0", f"--autoscaling-config={folder / 'cluster.yaml'}")
    with quiet_cluster(*flags, port=ray_port, **autoscaler) as cluster:
        server = cluster.launch(f"http://127.0.0.1:{port}", "serve", "run", folder / "serve.yaml")
        try:
            wait_for(server.healthy, "the service", pause=0.5)
            yield server
        finally:
            print(server.log())


def workers(server):
    """Return the raylet of each worker node."""
    found = []
    for raylet in server.processes("raylet/raylet"):
        with suppress(psutil.Error):
            if raylet.environ().get("RAY_NODE_TYPE_NAME") == "worker":
                found.append(raylet)
    return found


def test_load_brings_replicas_and_nodes_and_idleness_takes_them_away(tiny_folder, tmp_path):
    with autoscaling_service(
        tmp_path,
        model=str(tiny_folder),
        cpus_per_replica=1,
        min_replicas=0,
        max_replicas=2,
        target_tokens=4000,
        upscale_delay=0.5,
        downscale_delay=1,
        max_resumes=0,
    ) as server:
        assert not server.replicas() and not workers(server)

        # A request that finds no replica waits for one, on a node that has yet to start.
        heavy = Stream(server, max_tokens=2000, n=8)
        [first] = server.replicas()
        assert first.parent() in workers(server)
        wait_for(lambda: faults.INSTALLED in server.log(), "the steps to be slowed")

        # The policy counts tokens, so one large request is enough to add a second replica.
        wait_for(lambda: len(server.ready_replicas()) == 2, "a second replica")
        assert len(workers(server)) == 2
        # Every node on this machine forwards the same log files, so lines come more than once.
        conversions = set(re.findall(r"pid=(\d+)\) Preparing .*: 0/4 parts", server.log()))
        assert len(conversions) == 1, "both fetched the one conversion"
        # Each request goes to the shorter queue, so both replicas get some of these.
        light = [Stream(server, max_tokens=450, seed=7) for _ in range(4)]
        heavy.reply.close()

        # Scaling down must let the running streams finish, because max_resumes is 0.
        stopping = re.compile(r"Removing 1 replica from Deployment\(name='Replica'")
        wait_for(lambda: stopping.search(server.log()), "the decision to scale down")
        assert len(server.replicas()) == 2
        answers = [stream.finish() for stream in light]
        assert len(answers[0][0][1]) == 450 and answers == answers[:1] * 4
        assert complete(server, max_tokens=9, seed=7)[0][1] == answers[0][0][1][:9]

        wait_for(lambda: not server.replicas() and not workers(server), "the nodes to go", pause=1)
        assert server.healthy()
