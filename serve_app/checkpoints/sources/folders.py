"""A model's files, on disk, in a bucket or in a repository on the Hugging Face Hub."""

import os
import re
from pathlib import Path

from serve_app.errors import CheckpointError

URL = re.compile(r"https?://", re.IGNORECASE)
BUCKET = re.compile(r"(s3|gs)://", re.IGNORECASE)
ARCHIVE = re.compile(r"\.(tar|tgz|tar\.gz|zstd?)$", re.IGNORECASE)
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_NAME = re.compile(r"\.(bin|pt|safetensors|gguf|json|npy|zip|tar|zstd?)$", re.IGNORECASE)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def local(self, name: str) -> Path | None:
        """The file, if it is on this machine already."""
        path = self.path / name
        return path if path.is_file() else None

    def fetch(self, name: str) -> Path | None:
        return self.local(name)

    def names(self) -> list[str]:
        return sorted(entry.name for entry in self.path.iterdir())

    def find(self, *names: str) -> Path | None:
        """The first of these alternatives that is at hand, or else that can be fetched."""
        found = (look(name) for look in (self.local, self.fetch) for name in names)
        return next(filter(None, found), None)

    def find_optional(self, *names: str) -> Path | None:
        """As `find`, for files that most folders lack."""
        return self.find(*names)


def on_disk(source: str) -> Path | None:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises for an unknown user)
    found = source and os.path.exists(path)  # noqa: PTH110 (pathlib's raises for an overlong name)
    return path if found else None


def locate(source: str, revision: str | None = None) -> Path | Folder:
    """A path that exists wins over a hub id with the same spelling."""
    if path := on_disk(source):
        if revision:
            raise CheckpointError(f"{source} is on disk, and only a hub model has revisions")
        return path
    if BUCKET.match(source):
        from serve_app.checkpoints.sources.buckets import in_bucket

        if revision:
            raise CheckpointError(f"{source} is in a bucket, and only a hub model has revisions")
        return in_bucket(source)
    if not _HUB_ID.fullmatch(source) or _FILE_NAME.search(source):
        raise CheckpointError(f"'{source}' does not exist. Give a folder, a file or a hub id")
    from serve_app.checkpoints.sources.hub import HubFolder  # Its client is slow to import.

    return HubFolder(source, revision)


def open_folder(source: str) -> Folder:
    """The folder or repository `source`, or the folder that holds the file `source`."""
    place = locate(source)
    if isinstance(place, Folder):
        return place
    return Folder(place if place.is_dir() else place.parent)
