"""Computes a file's SHA-256, and caches it until the file changes, since weights are large."""

import hashlib
import logging
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

logger = logging.getLogger(__name__)

_CACHE_VERSION = "v1"
_KEPT_ON_DISK_FROM_BYTES = 64 << 20
_ANNOUNCED_FROM_BYTES = 1 << 30
_SETTLED_NS = 2 * 10**9
"""The age below which a digest is not cached. File times are coarse, so a younger file could change
again and keep its time.
"""


def file_digest(path: Path) -> str:
    """Return a file's SHA-256 in hex. Raise OSError if the file cannot be read."""
    status = path.stat()
    if abs(time.time_ns() - status.st_ctime_ns) < _SETTLED_NS:
        return _sha256(path)
    # Unlike mtime, which `cp -p` and image builders set, ctime moves with every write.
    stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return _remembered(path.resolve(), stamp, status.st_size)


@lru_cache(maxsize=16384)
def _remembered(path: Path, stamp: str, size: int) -> str:
    if size < _KEPT_ON_DISK_FROM_BYTES:
        return _sha256(path)
    from huggingface_hub import constants  # Slow to import.

    cache = Path(constants.HF_ASSETS_CACHE, "gptj-serve", "digests", _CACHE_VERSION)
    note = cache / hashlib.sha256(bytes(path)).hexdigest()[:32]
    with suppress(OSError):
        digest, _, noted = note.read_text("ascii", "replace").partition(" ")
        if noted == stamp:  # The stamp comes last, so a truncated file never matches.
            return digest
    if size >= _ANNOUNCED_FROM_BYTES:
        logger.info("Hashing %s. The result is kept until the file changes", path)
    digest = _sha256(path)
    with suppress(OSError):  # The cache may be read-only.
        cache.mkdir(parents=True, exist_ok=True)
        note.write_text(f"{digest} {stamp}")
    return digest


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
