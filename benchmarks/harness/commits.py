"""Extracts the package from another commit, to compare it with this one in the same run."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def package_at(commit: str) -> Iterator[str]:
    """Yield a temporary folder that holds that commit's `serve_app`."""
    archive = ["git", "archive", commit, "serve_app"]
    source = subprocess.check_output(archive, cwd=Path(__file__).parents[2])
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x"], cwd=folder, input=source, check=True)
        yield folder
