"""The package as users install it, outside the checkout. Each server then shows how it stops."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import requests

from benchmarks.harness.server import PATIENCE, running_server, wait_for
from tests.serving.calls import Stream, assert_keeps_running, complete, post

pytestmark = pytest.mark.ray

ROOT = Path(__file__).parents[3]
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")


@pytest.fixture
def source(tmp_path):
    """A copy, since building leaves files behind."""
    folder = tmp_path / "source"
    junk = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "serve_app", folder / "serve_app", ignore=junk)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


@contextmanager
def serving_from(requirement, tmp_path, env, **options):
    site = tmp_path / "site"
    install = [*PIP, "install", *OFFLINE, "--no-compile", "--target", site, requirement]
    subprocess.run(install, check=True)
    shutil.rmtree(tmp_path / "source")
    env = env | {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": ""}
    with running_server(cwd=tmp_path, env=env, **options) as server:
        assert len(complete(server, max_tokens=5)[0][1]) == 5
        assert "<html" in requests.get(server.url, timeout=60).text
        assert list(site.glob("serve_app/engine/__pycache__/engine.*")), "the replica ran this copy"
        yield server


def test_from_a_wheel_and_sigterm_drains(source, tmp_path, tiny_folder):
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source], check=True)
    [wheel] = tmp_path.glob("gptj_serve-*.whl")
    (tmp_path / "weights").symlink_to(tiny_folder)
    flags = ["--name", "another-name"]
    with serving_from(wheel, tmp_path, {}, flags=flags, model="weights") as server:
        stream = Stream(server, max_tokens=2000, seed=1)
        [replica] = server.processes("ServeReplica:another-name:Replica")
        replica.suspend()  # So that the stream cannot end before the test has seen it drain.
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: not server.healthy(), "the drain to begin", pause=0.05)
        assert post(server).status_code == 503
        replica.resume()
        assert len(stream.finish()[0][1]) == 2000
        assert server.process.wait(PATIENCE) == 0
        assert not server.processes()


def test_from_a_git_url_and_ctrl_c_leaves_nothing(source, tmp_path, tiny_folder):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    git = ("git", *identity, "-c", "core.hooksPath=/dev/null", "-c", "commit.gpgSign=false")
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]):
        subprocess.run([*git, *command], cwd=source, check=True)
    env = {"GPTJ_MODEL": str(tiny_folder)}
    with serving_from(f"git+file://{source}", tmp_path, env) as server:
        os.killpg(server.process.pid, signal.SIGINT)  # As a terminal does. The group is its own.
        assert server.process.wait(PATIENCE) == 0
        assert not server.processes()
        assert "Traceback" not in server.log()


def test_a_second_ctrl_c_drops_the_running_requests(tiny_folder):
    with running_server(model=tiny_folder) as server:
        stream = Stream(server, max_tokens=30000, attention_window=32)
        server.replicas()[0].suspend()
        os.killpg(server.process.pid, signal.SIGINT)
        wait_for(lambda: "Press Ctrl-C again" in server.log(), "the first Ctrl-C to be heard")
        wait_for(lambda: not server.healthy(), "the drain to begin")
        assert_keeps_running(server)
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(120) == 0, "it waited out the drain_timeout of 300 s"
        assert not server.processes()
        assert "Traceback" not in server.log()
        with pytest.raises(requests.RequestException):
            stream.finish()
