"""Tunes the garbage collector, allocator and OpenMP in the Ray workers that serve requests."""

import ctypes
import gc
import os
from contextlib import suppress

_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def import_engine() -> None:
    """Import the engine quickly, with OpenMP set up. Call this before anything imports torch."""
    # On a busy machine, an OpenMP thread that spins longer wastes its time slice on waiting.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    gc.disable()
    try:
        import serve_app.loading  # noqa: F401
    finally:
        gc.freeze()  # Imported objects live for ever, so the collector need not scan them.
        gc.enable()


def calm_garbage_collector() -> None:
    """Make garbage collections rare, and release the memory that loading has freed.

    Call this once a worker has started. Each step's small objects would otherwise trigger a
    collection.
    """
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    with suppress(AttributeError):  # Only glibc holds on to freed memory, and has malloc_trim.
        ctypes.CDLL(None).malloc_trim(0)
