"""Our script starts a worker just as Ray's own does."""

import json
import subprocess
import sys

import pytest
from ray._private.runtime_env.context import RuntimeEnvContext
from ray._private.workers import setup_worker

from serve_app.cluster import worker_start

REPORT = "import os, sys; print(sys.argv[1:], os.getcwd(), os.environ.get('GIVEN'))"


def start(script, worker, context):
    """Return what a worker printed, and whether its start imported Ray."""
    flags = ["--node-id=a b", "--language=PYTHON", "--runtime-env-hash=1"]
    flags += [f"--serialized-runtime-env-context={context.serialize()}"] if context else []
    command = [sys.executable, script.__file__, worker, *flags]
    env = {"PYTHONPROFILEIMPORTTIME": "1", "OTHER": "other"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    return done.stdout, " ray._raylet\n" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("context", "needs_ray"),
    [
        (None, False),
        (RuntimeEnvContext(env_vars={"GIVEN": json.dumps({"é": "a b"})}), False),
        (RuntimeEnvContext(env_vars={"GIVEN": "${OTHER}:more"}), True),
        (RuntimeEnvContext(command_prefix=["cd", "/", "&&"]), True),
        (RuntimeEnvContext(py_executable=f"env GIVEN=wrapped {sys.executable}"), True),
    ],
    ids=["nothing", "variables", "an expansion", "a folder", "another Python"],
)
def test_the_worker_gets_the_same_arguments_and_environment(tmp_path, context, needs_ray):
    (worker := tmp_path / "worker.py").write_text(REPORT)
    expected, _ = start(setup_worker, worker, context)
    assert start(worker_start, worker, context) == (expected, needs_ray)
