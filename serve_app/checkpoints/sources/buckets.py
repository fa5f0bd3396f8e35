"""A model's files under s3:// or gs://, copied into the model cache as they are needed."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import filelock
from huggingface_hub import constants
from pyarrow import fs

from serve_app.checkpoints.formats.files import escapes, first_line
from serve_app.checkpoints.sources.atomic import check_space
from serve_app.checkpoints.sources.folders import Folder
from serve_app.checkpoints.sources.progress import ProgressBar
from serve_app.errors import CheckpointError, OutageError

_CACHE_VERSION = "v1"
_CHUNK_BYTES = 32 << 20
_PASSING = re.compile(
    r"NETWORK_CONNECTION|SLOW_DOWN|INTERNAL_FAILURE|UNAVAILABLE|TIMEOUT|DEADLINE|HTTP status 5"
)


def in_bucket(url: str) -> Path | Folder:
    """One file, or mesh-transformer-jax's shards, are fetched at once."""
    scheme, _, path = url.rstrip("/").partition("://")
    with _reaching(url):
        store = _file_system(scheme.lower(), path.partition("/")[0])
        found = store.get_file_info(path)
        if found.is_file:
            return BucketFolder(url, store, {found.base_name: found}).copied(found.base_name)
        if found.type == fs.FileType.NotFound:
            raise CheckpointError(f"{url} does not exist")
        listed = store.get_file_info(fs.FileSelector(path))
        sharded = any(entry.base_name == "shard_0" for entry in listed)
        if sharded:
            listed = store.get_file_info(fs.FileSelector(path, recursive=True))
    files = {entry.path.removeprefix(f"{path}/"): entry for entry in listed if entry.is_file}
    folder = BucketFolder(url, store, {name: files[name] for name in files if not escapes(name)})
    if not sharded:
        return folder
    for name in folder.names():
        folder.copied(name)
    return folder.path


class BucketFolder(Folder):
    """Each state of the files has a cache folder of its own, so two uploads are never mixed."""

    def __init__(self, url: str, store: fs.FileSystem, files: dict[str, fs.FileInfo]) -> None:
        self._url, self._store, self._files = url.rstrip("/"), store, files
        state = [self._url, sorted((name, one.size, one.mtime_ns) for name, one in files.items())]
        name = hashlib.sha256(repr(state).encode()).hexdigest()[:16]
        self.path = Path(constants.HF_ASSETS_CACHE, "gptj-serve", "buckets", _CACHE_VERSION, name)

    def __str__(self) -> str:
        return self._url

    def names(self) -> list[str]:
        return sorted(self._files)

    def fetch(self, name: str) -> Path | None:
        return self.copied(name) if name in self._files else None

    def copied(self, name: str) -> Path:
        target = self.path / name
        partial = target.with_name(f".{target.name}.partial")
        with _reaching(f"{name} of {self}"):
            target.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.path.with_suffix(".lock")):
                if not target.exists():
                    self._append(self._files[name], partial)
                    partial.rename(target)
        return target

    def _append(self, source: fs.FileInfo, partial: Path) -> None:
        with partial.open("ab") as file, self._store.open_input_file(source.path) as remote:
            have = remote.seek(file.tell())
            check_space(partial.parent, source.size - have, self)
            with ProgressBar(desc=source.base_name, total=source.size, initial=have) as bar:
                while chunk := remote.read(_CHUNK_BYTES):
                    bar.update(file.write(chunk))
            file.flush()
            os.fsync(file.fileno())
        now = self._store.get_file_info(source.path)
        if now.size != source.size or abs(now.mtime_ns - source.mtime_ns) >= 10**9:
            partial.unlink()
            raise OutageError(f"{source.base_name} of {self} changed while it was being fetched")


def _file_system(scheme: str, bucket: str) -> fs.FileSystem:
    """With the credentials that each cloud's own tools would find."""
    if scheme == "gs":
        return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=30))
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION", "us-east-1") if endpoint else fs.resolve_s3_region(bucket)
    return fs.S3FileSystem(region=region, endpoint_override=endpoint)


@contextmanager
def _reaching(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        kind = OutageError if _PASSING.search(str(error)) else CheckpointError
        raise kind(
            f"{what} could not be fetched ({first_line(error)}). Check the address, the "
            "credentials, the network and the free disk space"
        ) from None
