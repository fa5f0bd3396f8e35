"""A real `serve run serve_app:app` on a free port of a private Ray."""

import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness.private_ray import free_port, private_processes, private_ray

PATIENCE = 600


def wait_for(condition: Callable, what: str, timeout: float = 180, pause: float = 0.2):
    """Call `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(pause)
    return value


@dataclass
class Server:
    url: str
    metrics_url: str
    process: subprocess.Popen
    env: dict[str, str]
    log_file: Path
    launched: float = field(default_factory=time.monotonic)
    start_seconds: float | None = None

    def log(self) -> str:
        return re.sub(r"\x1b\[[0-9;]*m", "", self.log_file.read_text(errors="replace"))

    def processes(self, title: str = "") -> list[psutil.Process]:
        """Return the processes of the server and its Ray whose command line contains `title`."""
        return private_processes(self.env, title)

    def replicas(self) -> list[psutil.Process]:
        """Return the replicas' processes, including those that are still loading."""
        return self.processes("ServeReplica:default:Replica")

    def ready_replicas(self) -> list[psutil.Process]:
        ready = re.findall(r"pid=(\d+)\).* Replica ready", self.log())
        return [replica for replica in self.replicas() if str(replica.pid) in ready]

    def healthy(self) -> bool:
        try:
            return requests.get(f"{self.url}/health", timeout=30).ok
        except requests.RequestException:
            return False

    def wait_until_ready(self, timeout: float = PATIENCE) -> None:
        """Wait until the banner has been printed and `/health` succeeds."""

        def ready() -> bool:
            if self.process.poll() is not None:
                raise RuntimeError(f"the server exited with {self.process.poll()}:\n{self.log()}")
            return " at http://" in self.log() and "Serving " in self.log() and self.healthy()

        try:
            wait_for(ready, "the server", timeout)
        except TimeoutError as error:
            raise TimeoutError(f"{error}:\n{self.log()}") from None
        self.start_seconds = self.start_seconds or time.monotonic() - self.launched

    def metrics_page(self) -> str:
        token = Path(self.env["HOME"], ".ray/auth_token")
        headers = {"Authorization": f"Bearer {token.read_text().strip()}"} if token.exists() else {}
        reply = requests.get(self.metrics_url, headers=headers, timeout=60)
        reply.raise_for_status()
        return reply.text

    def metrics(self) -> dict[str, float]:
        """Map the name of each of our metrics, without `ray_gptj_`, to its sum over all labels."""
        page = self.metrics_page()
        ours = "".join(line for line in page.splitlines(keepends=True) if "ray_gptj_" in line)
        totals: dict[str, float] = {}
        for family in text_string_to_metric_families(ours):
            for sample in family.samples:
                name = sample.name.removeprefix("ray_gptj_")
                totals[name] = totals.get(name, 0) + sample.value
        return totals

    def stop(self, number: int = signal.SIGTERM) -> int:
        self.process.send_signal(number)
        return self.process.wait(PATIENCE)


@contextmanager
def running_server(
    *,
    launcher: str = "serve",
    application: str = "serve_app:app",
    flags: Sequence[str] = (),
    env: dict[str, str] | None = None,
    cwd: Path | None = None,
    wait: bool = True,
    **settings,
) -> Iterator[Server]:
    """Start a server, and wait until it is ready unless `wait` is false.

    `flags` go to the launcher, which is `serve` or `gptj`. Every process is killed on exit, so call
    `stop` first for an orderly shutdown.
    """
    settings = {"port": free_port(), "metrics_port": free_port()} | settings
    if launcher == "gptj":
        command = ["serve", *flags, *(_flag(name, value) for name, value in settings.items())]
    else:
        command = ["run", *flags, application, *(f"{k}={v}" for k, v in settings.items())]
    with private_ray() as private:
        # Metrics are otherwise up to ten seconds old.
        full = private | {"RAY_metrics_report_interval_ms": "2000"} | (env or {})
        log_file = Path(private["HOME"], "server.log")
        with log_file.open("w") as log:
            process = subprocess.Popen(
                [Path(sys.executable).with_name(launcher), *command],
                env=full,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        server = Server(
            url=f"http://127.0.0.1:{settings['port']}",
            metrics_url=f"http://127.0.0.1:{settings['metrics_port']}/metrics",
            process=process,
            env=full,
            log_file=log_file,
        )
        try:
            if wait:
                server.wait_until_ready()
            yield server
        finally:
            process.kill()
            process.wait()


def _flag(name: str, value: object) -> str:
    dashed = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{dashed}" if value else f"--no-{dashed}"
    return f"--{dashed}={value}"
