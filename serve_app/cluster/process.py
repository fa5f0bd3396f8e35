"""Settings of the interpreter itself, for the workers that carry requests."""

import ctypes
import gc
import os
from contextlib import suppress

_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def import_engine() -> None:
    """Call it before anything else imports torch in a worker."""
    # A thread that spins for longer burns its share of a busy machine waiting for the others.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    gc.disable()
    try:
        import serve_app.loading  # noqa: F401
    finally:
        gc.freeze()  # Its objects last for ever, so the collector need never look at them.
        gc.enable()


def calm_garbage_collector() -> None:
    """Once a worker is up. Each step's small objects would otherwise set off a collection."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    with suppress(AttributeError):  # Only glibc keeps what loading has freed, and has this.
        ctypes.CDLL(None).malloc_trim(0)
