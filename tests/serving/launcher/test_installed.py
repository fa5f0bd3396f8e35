"""The package as users install it, outside the checkout."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import requests

from benchmarks.harness.server import PATIENCE, wait_for
from tests.serving.calls import Stream, complete, post
from tests.serving.quiet import quiet_server

pytestmark = pytest.mark.ray

ROOT = Path(__file__).parents[3]
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")


def copy_source(folder):
    """Copy the project's source to `folder`, because a build leaves files behind."""
    junk = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "serve_app", folder / "serve_app", ignore=junk)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def install(requirement, site):
    command = [*PIP, "install", *OFFLINE, "--no-compile", "--target", site, requirement]
    subprocess.run(command, check=True)
    return site


def installed_files(site):
    """Map each file's path to its content, except pip's own records and bytecode."""
    records = {"RECORD", "direct_url.json", "__pycache__"}
    files = [path.relative_to(site) for path in site.rglob("*") if path.is_file()]
    return {file: (site / file).read_bytes() for file in files if records.isdisjoint(file.parts)}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The folder into which a wheel of the project was installed."""
    folder = tmp_path_factory.mktemp("wheel")
    source = copy_source(folder / "source")
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, source], check=True)
    shutil.rmtree(source)
    [wheel] = folder.glob("gptj_serve-*.whl")
    return install(wheel, folder / "site")


def test_a_wheel_serves_and_sigterm_drains(site, tmp_path, tiny_folder):
    (tmp_path / "weights").symlink_to(tiny_folder)
    env = {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": ""}
    flags = ["--name", "another-name"]
    with quiet_server(cwd=tmp_path, env=env, flags=flags, model="weights") as server:
        assert len(complete(server, max_tokens=5)[0][1]) == 5
        assert "<html" in requests.get(server.url, timeout=60).text
        assert list(site.glob("serve_app/engine/__pycache__/engine.*")), "the replica ran this copy"

        stream = Stream(server, max_tokens=2000, seed=1)
        [replica] = server.processes("ServeReplica:another-name:Replica")
        replica.suspend()  # So that the stream cannot end before the test has seen the drain.
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: not server.healthy(), "the drain to begin", pause=0.05)
        assert post(server).status_code == 503
        replica.resume()
        assert len(stream.finish()[0][1]) == 2000
        assert server.process.wait(PATIENCE) == 0
        assert not server.processes()


def test_a_git_url_installs_the_same_files_as_a_wheel(site, tmp_path):
    source = copy_source(tmp_path / "source")
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    git = ("git", *identity, "-c", "core.hooksPath=/dev/null", "-c", "commit.gpgSign=false")
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]):
        subprocess.run([*git, *command], cwd=source, check=True)
    found = installed_files(install(f"git+file://{source}", tmp_path / "site"))
    assert Path("serve_app/api/playground/page.html") in found
    assert found == installed_files(site)
