"""What the benchmarks of a real GPU share: the `--tiny` flag, and failing on a slower path."""

import logging
import sys
from contextlib import contextmanager

from serve_app.errors import GptjError
from serve_app.model.machine.nvidia import gpu_fault


def add_tiny_flag(parser):
    parser.add_argument("--tiny", action="store_true", help="use a small model, to try the script")


class _Fallbacks(logging.Handler):
    """Records the warnings that the engine logs whenever it falls back to a slower path."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.seen = False

    def emit(self, record):
        self.seen = True
        print(f"FAILED: {record.getMessage()}", flush=True)


@contextmanager
def failing_on_fallbacks(device):
    """Exit with an error if the engine fell back, but only after the figures are printed."""
    if device == "cuda" and (fault := gpu_fault()):
        sys.exit(f"{fault}. Without a GPU, try `python -m benchmarks.gpu --device cpu --tiny`")
    fallbacks, logger = _Fallbacks(), logging.getLogger("serve_app")
    if device == "cuda":
        logger.addHandler(fallbacks)
    try:
        yield
    except GptjError as error:
        sys.exit(f"error: {error}")
    finally:
        logger.removeHandler(fallbacks)
    if fallbacks.seen:
        sys.exit("error: a fast path failed, so these figures are of a slower one")
