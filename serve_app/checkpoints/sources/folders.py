"""A model's files, on disk, in a bucket, at a URL or in a repository on the Hugging Face Hub."""

import os
import re
from pathlib import Path

from serve_app.checkpoints.formats.files import escapes
from serve_app.errors import CheckpointError

URL = re.compile(r"https?://", re.IGNORECASE)
BUCKET = re.compile(r"(s3|gs)://", re.IGNORECASE)
ARCHIVE = re.compile(r"\.(tar|tgz|tar\.gz|zstd?)$", re.IGNORECASE)
WEIGHTS = re.compile(r"\.(bin|pt|safetensors|gguf|index\.json)$", re.IGNORECASE)
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_HUB_FILE = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)/(.+)")
_FILE_NAME = re.compile(r"\.(bin|pt|safetensors|gguf|json|npy|zip)$", re.IGNORECASE)


class Folder:
    chosen: str | None = None
    """The weights file that a remote source names, in place of the usual one."""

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

    def version(self, name: str) -> str | None:
        """What changes with a remote file's content, known without downloading it."""
        return None

    def names(self) -> list[str]:
        return sorted(entry.name for entry in self.path.iterdir())

    def find(self, *names: str) -> Path | None:
        """The first of these alternatives that is at hand, or else that can be fetched."""
        found = (look(name) for look in (self.local, self.fetch) for name in names)
        return next(filter(None, found), None)

    def find_optional(self, *names: str) -> Path | None:
        """As `find`, for files that most folders lack."""
        return self.find(*names)

    def require(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise CheckpointError(f"{self} has no file {name}. Check its name")
        return path

    def as_whole(self) -> Path | None:
        """A copy of all of a remote folder, if it is one that cannot be read a file at a time."""
        return None


def on_disk(source: str) -> Path | None:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises for an unknown user)
    found = source and os.path.exists(path)  # noqa: PTH110 (pathlib's raises for an overlong name)
    return path if found else None


def peek(source: str, revision: str | None = None) -> tuple[Folder, str | None]:
    """A source's folder, and the name of the file if it names one. Nothing is downloaded.

    A path that exists wins over a hub id with the same spelling.
    """
    if path := on_disk(source):
        _refuse_revision(revision, f"{source} is on disk")
        return (Folder(path), None) if path.is_dir() else (Folder(path.parent), path.name)
    # Each of these clients is slow to import.
    if BUCKET.match(source):
        from serve_app.checkpoints.sources.buckets import list_bucket

        _refuse_revision(revision, f"{source} is in a bucket")
        folder, name = list_bucket(source)
    elif URL.match(source):
        _refuse_revision(revision, "The model is at a URL")
        folder, name = _at_url(source)
    else:
        folder, name = _on_the_hub(source, revision)
    if name and WEIGHTS.search(name):
        folder.chosen = name
    return folder, name


def locate(source: str, revision: str | None = None) -> Path | Folder:
    """A path, or a remote folder. A remote archive or mesh checkpoint is fetched at once."""
    if URL.match(source):
        raise CheckpointError("Only a model can be given by URL. Give a folder or a hub id")
    folder, name = peek(source, revision)
    if path := on_disk(source):
        return path
    if name and ARCHIVE.search(name):
        return folder.require(name)
    return folder.as_whole() or folder


def open_folder(source: str) -> Folder:
    """The folder or repository `source`, or the folder that holds the file `source`."""
    place = locate(source)
    if isinstance(place, Folder):
        return place
    return Folder(place if place.is_dir() else place.parent)


def _refuse_revision(revision: str | None, reason: str) -> None:
    if revision:
        raise CheckpointError(f"{reason}, and only a hub model has revisions")


def _at_url(source: str) -> tuple[Folder, str | None]:
    from serve_app.checkpoints.sources.urls import UrlFolder

    try:
        folder = UrlFolder(source)
    except ValueError:
        raise CheckpointError("The model's URL is malformed. Check its host name") from None
    return folder, folder.names()[0]


def _on_the_hub(source: str, revision: str | None) -> tuple[Folder, str | None]:
    from serve_app.checkpoints.sources.hub import HubFolder

    if not (_FILE_NAME.search(source) or ARCHIVE.search(source)):
        if _HUB_ID.fullmatch(source):
            return HubFolder(source, revision), None
    # A path that starts in a folder here is mistyped, and not the hub's.
    elif (named := _HUB_FILE.fullmatch(source)) and not (on_disk(named[1]) or escapes(named[3])):
        subfolder, _, name = named[3].rpartition("/")
        return HubFolder(f"{named[1]}/{named[2]}", revision, subfolder), name
    raise CheckpointError(f"'{source}' does not exist. Give a folder, a file or a hub id")
