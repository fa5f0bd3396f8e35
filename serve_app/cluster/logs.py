"""Sets up logging in Ray workers, so that our log lines reach the terminal."""

import logging
import re

# Serve logs the first for every deployment that does not autoscale, and the second during any
# long download.
_HARMLESS = re.compile("Cannot deregister autoscaling state|taken more than .* to initialize")


def show_logs() -> None:
    """Send this process's `serve_app` logs, from INFO up, to standard error."""
    logger = logging.getLogger("serve_app")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False


def hush_controller() -> None:
    """Filter two harmless warnings out of the log of Serve's controller, which calls this."""
    logging.getLogger("ray.serve").addFilter(lambda line: not _HARMLESS.search(line.getMessage()))
