"""Resolves the pinned versions for each supported system, whose wheels may differ from this
one's.
"""

import os
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PLATFORMS = ["x86_64-manylinux_2_28", "aarch64-manylinux_2_28", "aarch64-apple-darwin"]
ONLY_SOURCE = ["rouge-score", "sqlitedict", "word2number"]
"""lm-evaluation-harness needs these, which have no wheels. They are pure Python."""


def pins(text):
    lines = (line.partition("#")[0].strip() for line in text.splitlines())
    return dict(line.replace("_", "-").split("==") for line in lines if "==" in line)


PINS = pins((ROOT / "constraints.txt").read_text())


def resolved(platform, python, *flags):
    """Return the versions that uv picks, from the package index's metadata alone."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", *flags]
    command += ["--constraint=constraints.txt", "--only-binary=:all:", "--quiet"]
    command += [f"--no-binary={name}" for name in ONLY_SOURCE]
    command += [f"--python-platform={platform}", f"--python-version={python}"]
    env = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return pins(done.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
@pytest.mark.parametrize("platform", PLATFORMS)
def test_every_pin_has_a_wheel_and_none_conflicts(platform, python):
    found = resolved(platform, python, "--extra=dev")
    expected = {name: pin for name, pin in PINS.items() if name != "triton" or "linux" in platform}
    assert {name: found.get(name) for name in expected} == expected


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
def test_the_kernels_are_tested_under_the_triton_that_torch_brings():
    assert resolved(PLATFORMS[0], "3.12")["triton"] == version("triton")


def test_only_the_tested_minor_version_of_ray_is_allowed():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    [allowed] = [need.specifier for need in map(Requirement, needs) if need.name == "ray"]
    major, minor, _ = Version(PINS["ray"]).release
    assert [n for n in (minor - 1, minor, minor + 1) if f"{major}.{n}.0" in allowed] == [minor]
