"""Another commit's package, to measure beside this one's in the same run."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def package_at(commit: str) -> Iterator[str]:
    """A folder that holds that commit's `serve_app`."""
    archive = ["git", "archive", commit, "serve_app"]
    source = subprocess.check_output(archive, cwd=Path(__file__).parents[2])
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x"], cwd=folder, input=source, check=True)
        yield folder
