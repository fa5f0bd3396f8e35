"""Finds the folder that a source names: on disk, in a bucket, at a URL or on the hub."""

import logging
import re
from pathlib import Path

from serve_app.checkpoints.formats.files import escapes
from serve_app.checkpoints.sources.folders import ARCHIVE, BUCKET, URL, WEIGHTS, Folder, on_disk
from serve_app.checkpoints.sources.runs import choose_checkpoint, within_run
from serve_app.errors import CheckpointError

logger = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_HUB_FILE = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)/(.+)")
_FILE_NAME = re.compile(r"\.(bin|pt|safetensors|gguf|json|npy|zip)$", re.IGNORECASE)


def peek(source: str, revision: str | None = None) -> tuple[Folder, str | None]:
    """Return a source's folder, and the file's name if it names a file, without downloading.

    A path that exists wins over a hub id with the same spelling.
    """
    if path := on_disk(source):
        _refuse_revision(revision, f"{source} is on disk")
        if path.is_dir():
            return Folder(within_run(path)), None
        return Folder(path.parent), path.name
    # The clients for buckets, URLs and the hub are slow to import, so each is imported on use.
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
    """Return a source's local path or remote folder.

    A remote archive or mesh checkpoint is downloaded at once, and its local path is returned.
    """
    if URL.match(source):
        raise CheckpointError("Only a model can be given by URL. Give a folder or a hub id")
    folder, name = peek(source, revision)
    if path := on_disk(source):
        return path if name else folder.path
    if name and ARCHIVE.search(name):
        archive = folder.require(name)
        folder.mark_complete()
        return archive
    return folder.as_whole() or folder


def open_folder(source: str, revision: str | None = None) -> Folder:
    """Return the folder or repository `source`, or the folder that holds the file `source`."""
    place = locate(source, revision)
    if isinstance(place, Folder):
        return place
    return Folder(place if place.is_dir() else place.parent)


def settled(source: str) -> str:
    """Return the checkpoint-N to load if `source` is a Trainer's output folder, or else `source`.

    Call this once and keep the result, since training may save another checkpoint meanwhile.
    """
    if (path := on_disk(source)) and (choice := choose_checkpoint(path)):
        logger.warning("%s", choice)
        return str(choice.checkpoint)
    return source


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
    # A missing path whose first folder exists here is a typing mistake, not a hub id.
    elif (named := _HUB_FILE.fullmatch(source)) and not (on_disk(named[1]) or escapes(named[3])):
        subfolder, _, name = named[3].rpartition("/")
        return HubFolder(f"{named[1]}/{named[2]}", revision, subfolder), name
    raise CheckpointError(f"'{source}' does not exist. Give a folder, a file or a hub id")
