"""Where what suits only this machine is kept: the compiled CPU kernels, and a card's tuning."""

import os
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gptj-serve"
