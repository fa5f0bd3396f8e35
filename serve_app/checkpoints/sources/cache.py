"""The on-disk cache of downloads, unpacked archives and quantised weights."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
from huggingface_hub import constants

from serve_app.errors import CheckpointError, first_line

_CACHE_VERSION = "v1"


def cache_path(kind: str, key: str) -> Path:
    name = hashlib.sha256(key.encode()).hexdigest()[:16]
    return Path(constants.HF_ASSETS_CACHE, "gptj-serve", kind, _CACHE_VERSION, name)


def locked(path: Path) -> filelock.BaseFileLock:
    """Return a cache entry's file lock, so that processes which start together fill it once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(path.with_suffix(".lock"))


@contextmanager
def storing(what: str) -> Iterator[None]:
    """Turn an OSError from writing the cache into a CheckpointError that names `what`."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"{what} could not be stored in the cache ({first_line(error)}). "
            "Make room, or point HF_HOME at another disk"
        ) from None
