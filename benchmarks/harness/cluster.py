"""A Ray cluster whose nodes are processes on this machine, for commands to join."""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.harness.private_ray import free_port, private_ray
from benchmarks.harness.server import PATIENCE, Server
from serve_app.cluster.ray_compat import WORKER_START

BIN = Path(sys.executable).parent
STORE_BYTES = 800 * 2**20
_QUICK_WORKERS = f"""
from ray._private import ray_constants
ray_constants.SETUP_WORKER_FILENAME = {WORKER_START!r}
"""
_RAY = f"{_QUICK_WORKERS}from ray.scripts.scripts import main; main()"
"""The `ray` command, with workers that start as quickly as those of a local Ray."""
_JOIN = f"""{_QUICK_WORKERS}
import json, os, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

options = RayParams(
    gcs_address=os.environ["RAY_ADDRESS"],
    num_cpus=int(sys.argv[1]),
    labels=json.loads(sys.argv[2]),
    object_store_memory={STORE_BYTES},
    include_log_monitor=False,  # The nodes share one log folder, which the head's monitor reads.
    **dict.fromkeys(["min_worker_port", "max_worker_port", "dashboard_agent_listen_port"], 0),
)
Node(options, head=False, shutdown_at_exit=False, spawn_reaper=False)
"""


@dataclass
class Cluster:
    env: dict[str, str]
    metrics_port: int

    def run(self, *command: object, **variables: str) -> subprocess.CompletedProcess:
        """Run a command of the virtual environment to its end. Its stderr is merged into
        `stdout`.
        """
        return subprocess.run(
            [BIN / str(command[0]), *map(str, command[1:])],
            env=self.env | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=PATIENCE,
        )

    def launch(self, url: str, *command: object, **variables: str) -> Server:
        """Start a command that serves at `url`, without waiting until it is ready."""
        log_file = Path(self.env["HOME"], f"server-{free_port()}.log")
        with log_file.open("w") as log:
            process = subprocess.Popen(
                [BIN / str(command[0]), *map(str, command[1:])],
                env=self.env | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        metrics = f"http://127.0.0.1:{self.metrics_port}/metrics"
        return Server(url, metrics, process, self.env, log_file)

    def add_node(self, cpus: int, **labels: str) -> None:
        """Add a worker node through Ray's `Node` class, because `ray start` refuses to join a
        cluster that is confined to loopback.
        """
        self._start([sys.executable, "-c", _JOIN, str(cpus), json.dumps(labels)], {})

    def start_head(self, flags: Sequence[str], variables: dict[str, str]) -> None:
        ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        ports += [f"--metrics-export-port={self.metrics_port}"]
        head = ["--head", "--include-dashboard=false", f"--object-store-memory={STORE_BYTES}"]
        self._start([sys.executable, "-c", _RAY, "start", *head, *ports, *flags], variables)

    def _start(self, command: list, variables: dict[str, str]) -> None:
        log_file = Path(self.env["HOME"], "nodes.log")
        with log_file.open("a") as log:  # Not a pipe, which the daemons would hold open.
            done = subprocess.run(command, env=self.env | variables, stdout=log, stderr=log)
        if done.returncode:
            raise RuntimeError(f"a node did not start:\n{log_file.read_text()}")


def end_node(worker: psutil.Process) -> None:
    """Kill every process of the node that `worker` runs on, with no warning."""
    raylet = worker.parent()
    for process in [raylet, *raylet.children(recursive=True)]:
        with suppress(psutil.Error):
            process.kill()


@contextmanager
def running_cluster(
    *flags: str, port: int = 0, env: dict[str, str] | None = None, **head: str
) -> Iterator[Cluster]:
    """Start a head node with `ray start` and these flags.

    Every node and command gets the variables in `env`. Only the head gets those in `head`.
    """
    port = port or free_port()
    with private_ray() as private:
        ours = {
            "RAY_ADDRESS": f"127.0.0.1:{port}",
            "RAY_AUTH_MODE": "disabled",
            "RAY_enable_worker_prestart": "0",
            "RAY_worker_niceness": "0",
            "RAY_SERVE_HAPROXY_STATS_PORT": str(free_port()),
            "RAY_SERVE_HAPROXY_METRICS_PORT": str(free_port()),
        }
        cluster = Cluster(private | ours | (env or {}), free_port())
        cluster.start_head([f"--port={port}", *flags], head)
        yield cluster
