"""Our own log lines, from any Ray worker to the terminal."""

import logging
import re

# The first is said of every deployment that does not autoscale, the second of any download.
_HARMLESS = re.compile("Cannot deregister autoscaling state|taken more than .* to initialize")


def show_logs() -> None:
    logger = logging.getLogger("serve_app")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False


def hush_controller() -> None:
    """Serve's controller calls this when it starts."""
    logging.getLogger("ray.serve").addFilter(lambda line: not _HARMLESS.search(line.getMessage()))
