"""Reads files under s3:// or gs://, and copies them into the cache as they are needed."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from pyarrow import fs

from serve_app.checkpoints.formats.files import escapes
from serve_app.checkpoints.sources.atomic import check_space
from serve_app.checkpoints.sources.cache import cache_path, locked
from serve_app.checkpoints.sources.folders import ARCHIVE, Folder
from serve_app.checkpoints.sources.progress import ProgressBar
from serve_app.errors import CheckpointError, OutageError, first_line

_CHUNK_BYTES = 32 << 20
_TRANSIENT = re.compile(
    r"NETWORK_CONNECTION|SLOW_DOWN|INTERNAL_FAILURE|UNAVAILABLE|TIMEOUT|DEADLINE|HTTP status 5"
)


def list_bucket(url: str) -> tuple[Folder, str | None]:
    """Return the folder at `url` and None, or for a file, its folder and its name."""
    url = url.rstrip("/")
    scheme, _, path = url.partition("://")
    with _reaching(url):
        store = _file_system(scheme.lower(), path.partition("/")[0])
        found = store.get_file_info(path)
        if found.type == fs.FileType.NotFound:
            raise CheckpointError(f"{url} does not exist")
        if not found.is_file:
            listed = store.get_file_info(fs.FileSelector(path))
            if any(entry.base_name == "shard_0" for entry in listed):
                listed = store.get_file_info(fs.FileSelector(path, recursive=True))
            return BucketFolder(url, store, listed), None
    listed = [found] if ARCHIVE.search(path) else _with_neighbours(url, store, found)
    return BucketFolder(url.rpartition("/")[0], store, listed), found.base_name


def _with_neighbours(url: str, store: fs.FileSystem, file: fs.FileInfo) -> list[fs.FileInfo]:
    """List the folder that holds a file, or return only the file if listing is not allowed."""
    try:
        with _reaching(url):
            return list(store.get_file_info(fs.FileSelector(file.path.rpartition("/")[0])))
    except OutageError:
        raise
    except CheckpointError:  # The credentials allow no listing, and a ggml file needs none.
        return [file]


class BucketFolder(Folder):
    """A folder in a bucket.

    Each upload of a file gets its own cache entry, so that no file changes while it is being read.
    """

    def __init__(self, url: str, store: fs.FileSystem, listed: list[fs.FileInfo]) -> None:
        self._url = url
        self._store = store
        prefix = url.partition("://")[2] + "/"
        files = {entry.path.removeprefix(prefix): entry for entry in listed if entry.is_file}
        self._files = {name: files[name] for name in files if not escapes(name)}
        self._versions: dict[str, str] = {}

    def __str__(self) -> str:
        return self._url

    def names(self) -> list[str]:
        return sorted(self._files)

    def version(self, name: str) -> str | None:
        if name in self._files and name not in self._versions:
            with _reaching(f"{name} of {self}"):
                self._versions[name] = self._ask_version(name)
        return self._versions.get(name)

    def local(self, name: str) -> Path | None:
        path = self._cache_folder([name]) / name
        return path if path.is_file() else None

    def fetch(self, name: str) -> Path | None:
        return self._copy(name, self._cache_folder([name])) if name in self._files else None

    def as_whole(self) -> Path | None:
        if not any(name.startswith("shard_0/") for name in self._files):
            return None
        folder = self._cache_folder(self.names())
        for name in self.names():
            self._copy(name, folder)
        return folder

    def _cache_folder(self, names: list[str]) -> Path:
        return cache_path("buckets", repr([self._url, names, *map(self.version, names)]))

    def _copy(self, name: str, folder: Path) -> Path:
        target = folder / name
        partial = target.with_name(f".{target.name}.partial")
        with _reaching(f"{name} of {self}"), locked(folder):
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                self._append(name, partial)
                partial.rename(target)
        return target

    def _ask_version(self, name: str) -> str:
        """Return a file's size and ETag, which identify one upload of it.

        The modification time in a listing would not do, since it is only in whole seconds.
        """
        with self._store.open_input_file(self._files[name].path) as remote:
            marks = remote.metadata()
            return f"{remote.size()} {marks.get('ETag') or marks.get('generation')}"

    def _append(self, name: str, partial: Path) -> None:
        source = self._files[name]
        with partial.open("ab") as file, self._store.open_input_file(source.path) as remote:
            have = remote.seek(file.tell())
            check_space(partial.parent, source.size - have, self)
            with ProgressBar(desc=source.base_name, total=source.size, initial=have) as bar:
                while chunk := remote.read(_CHUNK_BYTES):
                    bar.update(file.write(chunk))
            file.flush()
            os.fsync(file.fileno())
        if self._ask_version(name) != self.version(name):
            partial.unlink()
            raise OutageError(f"{source.base_name} of {self} changed while it was being fetched")


def _file_system(scheme: str, bucket: str) -> fs.FileSystem:
    """Connect to a bucket with the credentials that its cloud's own tools would find."""
    if scheme == "gs":
        return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=30))
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION", "us-east-1") if endpoint else fs.resolve_s3_region(bucket)
    return fs.S3FileSystem(region=region, endpoint_override=endpoint)


@contextmanager
def _reaching(what: str) -> Iterator[None]:
    """Turn pyarrow's errors into ours: an OutageError if trying again could help."""
    try:
        yield
    except (OSError, ValueError) as error:
        kind = OutageError if _TRANSIENT.search(str(error)) else CheckpointError
        raise kind(
            f"{what} could not be fetched ({first_line(error)}). Check the address, the "
            "credentials, the network and the free disk space"
        ) from None
