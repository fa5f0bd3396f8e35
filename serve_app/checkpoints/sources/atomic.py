"""Writes a folder atomically, so that it appears complete or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from serve_app.errors import CheckpointError


@contextmanager
def atomic_folder(target: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield an empty folder, and rename it to `target` if the block succeeds.

    Files left by a killed process are cleared the next time that `target` is written.
    """
    scratch = target.with_name(f".{target.name}.partial")
    new = scratch / "new"
    old = scratch / "old"
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(scratch / "lock").acquire(blocking=False)
    except filelock.Timeout:
        raise CheckpointError(f"Another process is writing {target}. Wait for it") from None
    with lock:
        try:
            for leftover in (new, old):
                shutil.rmtree(leftover, ignore_errors=True)
            new.mkdir()
            yield new
            _flush(new)
            if overwrite and target.exists():
                target.rename(old)
            new.rename(target)  # Fails if a folder with files in it has appeared meanwhile.
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
            shutil.rmtree(scratch, ignore_errors=True)


def check_space(folder: Path, needed: int, what: object) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise CheckpointError(
            f"{what} needs {needed / 1e9:.1f} GB, but the disk of {folder} has "
            f"{free / 1e9:.1f} GB free. Make room, or use another disk"
        )


def _flush(folder: Path) -> None:
    """Sync a folder's files, so that a power cut cannot keep the rename and lose the data."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
