"""What the benchmarks of a real card share: their flags for a trial, and how they fail."""

import logging
import sys
from contextlib import contextmanager

from serve_app.errors import GptjError
from serve_app.model.machine.nvidia import gpu_fault


def add_trial_flags(parser):
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--tiny", action="store_true", help="a small shape, to try the script")


class _Fallbacks(logging.Handler):
    """The product warns whenever it takes a slower path, and then goes on."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.seen = False

    def emit(self, record):
        self.seen = True
        print(f"FAILED: {record.getMessage()}", flush=True)


@contextmanager
def failing_on_fallbacks(device):
    """Ends the program with an error, but only after the slower path has given its figures too."""
    if device == "cuda" and (fault := gpu_fault()):
        sys.exit(f"{fault}. --device cpu --tiny tries the script without a GPU")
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
