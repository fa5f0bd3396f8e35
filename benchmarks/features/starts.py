"""Times a first answer and a conversion. Both sides pay for starting a new process."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import perf_counter

import requests

from benchmarks.features import programs
from benchmarks.features.results import Result
from benchmarks.harness.private_ray import free_port, private_ray
from benchmarks.harness.server import PATIENCE, running_server, wait_for

STARTS = ("first-answer", "convert")
_PROGRAM = [sys.executable, "-P", programs.__file__]
_GPTJ = [sys.executable, "-m", "serve_app"]
_SAME_SIZE = 0.01
"""A Pythia that is rewritten as GPT-J gains a bias for its head, and loses a norm in each layer."""


@contextmanager
def _process(command: list) -> Iterator[subprocess.Popen]:
    """Run a command with the hub offline. Its errors are shown only if the block fails."""
    with private_ray() as env, tempfile.TemporaryFile("w+") as log:
        del env["RAY_ADDRESS"]  # It would make `gptj batch` start Ray.
        process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=log, text=True)
        try:
            yield process
        except Exception as error:
            log.seek(0)
            raise RuntimeError(f"{command} failed:\n{log.read()}") from error
        finally:
            process.kill()
            process.communicate()


def _first_line(*command: str) -> tuple[float, str]:
    start = perf_counter()
    with _process(command) as process:
        if not (line := process.stdout.readline()):
            raise RuntimeError("it printed nothing")
        return perf_counter() - start, line.rstrip("\n")


def _first_reply(process: subprocess.Popen, url: str, start: float) -> tuple[float, str]:
    body = {"prompt": programs.PROMPT, "max_tokens": programs.NEW_TOKENS, "temperature": 0}

    def reply() -> requests.Response | None:
        if process.poll() is not None:
            raise RuntimeError(f"the server exited with {process.poll()}")
        with suppress(requests.ConnectionError):
            return requests.post(f"{url}/v1/completions", json=body, timeout=PATIENCE)
        return None

    text = wait_for(reply, "the first answer", PATIENCE, pause=0.1).json()["choices"][0]["text"]
    return perf_counter() - start, text


def _our_server(model: str) -> tuple[float, str]:
    start = perf_counter()
    with running_server(wait=False, model=model, device="cpu", dtype="float32") as server:
        return _first_reply(server.process, server.url, start)


def _their_server(model: str) -> tuple[float, str]:
    start, port = perf_counter(), free_port()
    with _process([*_PROGRAM, "their_server", model, str(port)]) as process:
        return _first_reply(process, f"http://127.0.0.1:{port}", start)


def _our_job(model: str) -> tuple[float, str]:
    options = [f"--max-tokens={programs.NEW_TOKENS}", "--temperature=0", "--dtype=float32"]
    job = ["batch", f"--text={programs.PROMPT}", f"--model={model}", "--device=cpu", *options]
    return _first_line(*_GPTJ, *job)


def _converted(command: Callable[[Path], list]) -> tuple[float, int]:
    """Run the command that writes a folder. Return its seconds, and its weights' bytes."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, start = Path(scratch, "converted"), perf_counter()
        with _process(command(folder)) as process:
            if process.wait():
                raise RuntimeError(f"it exited with {process.wait()}")
            seconds = perf_counter() - start
        return seconds, sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def time_start(name: str, size: str, model: str, interfaces: list[str]) -> Iterator[Result]:
    """Time one of STARTS. The model must have been loaded before, so that its files are cached."""
    if name == "convert":
        theirs, expected = _converted(lambda to: [*_PROGRAM, "their_conversion", model, to])
        ours, found = _converted(lambda to: [*_GPTJ, "convert", model, to, "--dtype=bfloat16"])
        yield Result(name, size, "command", ours, theirs, 1, abs(found / expected - 1) < _SAME_SIZE)
        return
    script = None
    for interface in interfaces:
        if interface == "HTTP":
            (theirs, expected), (ours, found) = _their_server(model), _our_server(model)
        else:
            theirs, expected = script = script or _first_line(*_PROGRAM, "their_answer", model)
            is_job = interface == "batch"
            ours, found = _our_job(model) if is_job else _first_line(*_PROGRAM, "our_answer", model)
        yield Result(name, size, interface, ours, theirs, 1, found == expected)
