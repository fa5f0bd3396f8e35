"""A private Ray: on loopback, with its own files, and ended by process id. It needs no root."""

import os
import random
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

# Without bytecode on disk, every worker would compile serve_app again, as no installed copy does.
_DROPPED = ("RAY_", "GPTJ_", "PYTHONDONTWRITEBYTECODE")
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")
# These are below the kernel's ephemeral ports, so Ray cannot take one before the caller opens it.
_PORTS = iter(random.Random().sample(range(20000, 30000), 10000))


def free_port() -> int:
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


@contextmanager
def private_ray() -> Iterator[dict[str, str]]:
    """Yield the whole environment for a process that starts Ray, and kill its processes afterwards.

    The hub is offline in that environment, so models must be in the cache already.
    """
    cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_DROPPED) and name.lower() not in _PROXIES
    }
    # Not under TMPDIR: Ray's socket paths must fit in about 100 bytes.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        # Where this file is missing, Ray's dashboard asks the cloud metadata addresses instead.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = inherited | {
            "HOME": home,
            "XDG_CACHE_HOME": cache,
            "HF_HOME": os.environ.get("HF_HOME", f"{cache}/huggingface"),
            "HF_HUB_OFFLINE": "1",
            "RAY_TMPDIR": home,
            "RAY_ADDRESS": "local",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            # `ray start` sends a report even when statistics are off. An invalid URL stops that.
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",
            "RAY_DEDUP_LOGS": "0",
            # Otherwise setproctitle overwrites the environment that `private_processes` reads.
            "SPT_NOENV": "1",
        }
        try:
            yield env
        finally:
            end_processes(env)


def private_processes(env: dict[str, str], title: str = "") -> list[psutil.Process]:
    """Return the processes that have this environment and `title` in their command line.

    Orphans are included, and the calling process is not.
    """
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            named = process.pid != os.getpid() and title in " ".join(process.cmdline())
            if named and process.environ().get("RAY_TMPDIR") == env["RAY_TMPDIR"]:
                found.append(process)
    return found


def end_processes(env: dict[str, str]) -> None:
    for _ in range(10):  # A dying raylet may have just started another worker.
        processes = private_processes(env)
        if not processes:
            return
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=0.5)


@contextmanager
def local_ray(**options) -> Iterator[None]:
    """Start a private Ray with this process as its driver."""
    import ray

    from serve_app.cluster.connection import connect

    with private_ray() as env, patch.dict(os.environ, env, clear=True):
        try:
            connect("local", **options)
            yield
        finally:
            ray.shutdown()
