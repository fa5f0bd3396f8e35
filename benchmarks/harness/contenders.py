"""Runs the servers that a benchmark compares. Each is frozen while it is not being measured."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes.util import find_library
from dataclasses import dataclass
from pathlib import Path

import psutil
import requests

from benchmarks.harness.commits import package_at
from benchmarks.harness.load import run_over_http
from benchmarks.harness.private_ray import free_port, private_processes, private_ray
from benchmarks.harness.server import PATIENCE, running_server, wait_for
from benchmarks.workloads import Ask, Timing

ROOT = Path(__file__).parents[2]


@dataclass
class Contender:
    url: str
    processes: Callable[[], list[psutil.Process]]
    peak_memory: int = 0
    """The peak bytes of all the server's processes together, with shared pages counted once."""
    llama_cpp: bool = False

    @contextmanager
    def awake(self) -> Iterator[None]:
        self._each(psutil.Process.resume)
        try:
            # Let the timers that expired while the server was frozen fire before the clock starts.
            wait_for(lambda: _healthy(self.url), self.url)
            wait_for(lambda: psutil.cpu_percent(0.5) * psutil.cpu_count() < 50, "quiet", 5)
        except TimeoutError as error:
            print(f"warning: {error}", file=sys.stderr)
        yield
        self._each(psutil.Process.suspend)

    def run(self, asks: list[Ask], **options) -> Timing:
        with self.awake():
            timing = run_over_http(self.url, asks, self.llama_cpp, **options)
        self.peak_memory = max(self.peak_memory, sum(self._each(_peak_memory)))
        return timing

    def _each(self, action: Callable) -> list:
        results = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                results.append(action(process))
        return results


def _peak_memory(process: psutil.Process) -> int:
    """Return a process's peak memory since the last call, and reset its high-water mark.

    The peak is the process's PSS now, plus what its RSS has fallen from the high-water mark.
    """
    folder = Path(f"/proc/{process.pid}")
    status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
    peak, now = (int(status.get(name, "0").split()[0]) * 1024 for name in ("VmHWM", "VmRSS"))
    share = process.memory_full_info().pss
    (folder / "clear_refs").write_text("5")
    return share + peak - now


def _healthy(url: str) -> bool:
    try:
        return requests.get(f"{url}/health", timeout=30).ok
    except requests.RequestException:
        return False


def _started(url: str, processes: Callable[[], list[psutil.Process]]) -> Contender:
    """Return a contender for a ready server, and reset its peak memory to leave out loading."""
    contender = Contender(url, processes)
    contender._each(_peak_memory)
    return contender


@contextmanager
def ours(model: str, **settings) -> Iterator[Contender]:
    with running_server(model=model, **settings) as server:
        yield _started(server.url, server.processes)


@contextmanager
def ours_at(commit: str, model: str, **settings) -> Iterator[Contender]:
    """Run this server as it was at another commit."""
    model = str(Path(model).absolute()) if Path(model).exists() else model
    with (
        package_at(commit) as folder,
        ours(model, cwd=Path(folder), env={"PYTHONPATH": folder}, **settings) as server,
    ):
        yield server


@contextmanager
def vllm(
    model: str, venv: Path, dtype: str, kv_gib: int, host_bound: bool = False
) -> Iterator[Contender]:
    """Run vLLM. With `host_bound`, it computes on one thread and writes no access log."""
    port, cores = free_port(), psutil.Process().cpu_affinity()
    command = [venv / "bin/python", "-m", "vllm.entrypoints.openai.api_server", "--model", model]
    command += ["--dtype", dtype, "--host", "127.0.0.1", "--port", str(port)]
    if host_bound:
        command, cores = [*command, "--disable-uvicorn-access-log"], cores[-1:]
    # vLLM recommends preloading both of these libraries.
    preloads = [find_library("tcmalloc_minimal"), str(venv / "lib/libiomp5.so")]
    env = {
        "LD_PRELOAD": ":".join(filter(None, preloads)),
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
        "VLLM_CPU_KVCACHE_SPACE": str(kv_gib),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
    }
    with _peer(command, port, env) as contender:
        yield contender


@contextmanager
def llama_cpp(server: Path, gguf: Path, slots: int, kv_tokens: int) -> Iterator[Contender]:
    port, cores = free_port(), len(psutil.Process().cpu_affinity())
    command = [server, "-m", gguf, "--host", "127.0.0.1", "--port", port, "--offline", "-t", cores]
    command += ["-np", slots, "-c", kv_tokens, "--threads-http", slots + 4, "--cache-ram", 0]
    with _peer(list(map(str, command)), port, {}) as contender:
        contender.llama_cpp = True
        yield contender


@contextmanager
def openvino(exported: Path, venv: Path, kv_tokens: int) -> Iterator[Contender]:
    port = free_port()
    command = [venv / "bin/python", "-m", "benchmarks.harness.openvino_server", exported]
    command += [kv_tokens, port]
    with _peer(list(map(str, command)), port, {"PYTHONPATH": str(ROOT)}) as contender:
        yield contender


@contextmanager
def transformers(model: str, dtype: str) -> Iterator[Contender]:
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.harness.padded_server", model, dtype, str(port)]
    with _peer(command, port, {"PYTHONPATH": str(ROOT)}) as contender:
        yield contender


@contextmanager
def _peer(command: list, port: int, extra: dict[str, str]) -> Iterator[Contender]:
    # No Ray starts here. Its environment is used because it is offline, and marks the peer's
    # processes so that they are ended afterwards.
    with private_ray() as env:
        url, log = f"http://127.0.0.1:{port}", Path(env["HOME"], "peer.log")
        with log.open("w") as file:
            process = subprocess.Popen(command, env=env | extra, stdout=file, stderr=file)
        wait_for(lambda: process.poll() is not None or _healthy(url), url, PATIENCE, pause=1)
        if process.poll() is not None:
            raise RuntimeError(f"{command[2]} did not start:\n{log.read_text()[-4000:]}")
        yield _started(url, lambda: private_processes(env))
