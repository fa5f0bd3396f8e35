"""The folder for machine-specific files: the compiled CPU kernels and the GPU's tuning results."""

import os
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gptj-serve"
