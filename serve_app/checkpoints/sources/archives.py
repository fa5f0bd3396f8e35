"""Tar archives, on disk or at a URL, unpacked once into the model cache."""

import hashlib
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import filelock
from huggingface_hub import constants

from serve_app.checkpoints.formats.files import escapes, first_line, read_magic
from serve_app.checkpoints.sources.atomic import atomic_folder, check_space
from serve_app.checkpoints.sources.download import download
from serve_app.checkpoints.sources.progress import ProgressBar
from serve_app.errors import CheckpointError
from serve_app.settings.resolve import public_name

_CACHE_VERSION = "v1"
_ZSTD_MAGIC = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_MAX_MEMBERS = 100_000
_CHUNK_BYTES = 4 << 20


def unpacked(source: str | Path) -> Path:
    """The folder that an archive holds, given its path or, as a string, its URL."""
    identity = str(source)
    if isinstance(source, Path):
        status = source.stat()
        identity = f"{source.resolve()} {status.st_size} {status.st_mtime_ns}"
    try:
        name = str(source) if isinstance(source, Path) else public_name(source)
    except ValueError:
        raise CheckpointError("The model's URL is malformed. Check its host name") from None
    try:
        cache = Path(constants.HF_ASSETS_CACHE, "gptj-serve", "archives", _CACHE_VERSION)
        folder = cache / hashlib.sha256(identity.encode()).hexdigest()[:16]
        if not folder.exists():
            cache.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder.with_suffix(".lock")):
                if not folder.exists():
                    _fill(folder, source, name)
    except OSError as error:
        raise CheckpointError(
            f"{name} could not be unpacked ({first_line(error)}). "
            "Make room, or point HF_HOME at another disk"
        ) from None
    return _innermost(folder)


def _fill(folder: Path, source: str | Path, name: str) -> None:
    if isinstance(source, Path):
        _extract(source, folder, name)
        return
    archive = folder.with_suffix(".download")
    if not archive.exists():
        download(source, archive)
    try:
        _extract(archive, folder, name)
    except _BadArchiveError:
        archive.unlink()
        raise
    archive.unlink()


class _BadArchiveError(CheckpointError):
    """Unlike a full disk, this makes a download not worth keeping."""


def _extract(archive: Path, folder: Path, name: str) -> None:
    import zstandard

    zstd = _ZSTD_MAGIC.match(read_magic(archive))
    bar = ProgressBar(desc="Unpacking", total=archive.stat().st_size)
    with bar, archive.open("rb") as file, atomic_folder(folder) as into:
        stream: IO[bytes] = file
        if zstd:
            decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
            stream = decompressor.stream_reader(file, read_across_frames=True)
        try:
            with tarfile.open(fileobj=stream, mode="r|*") as tar:
                tar.extraction_filter = getattr(tarfile, "data_filter", None)  # From 3.11.4.
                for member in _files(tar, name):
                    check_space(into, member.size, f"{member.name} in {name}")
                    tar.extract(member, into, set_attrs=False)
                    bar.update(file.tell() - bar.n)
                _check_end(tar)
            bar.update(bar.total - bar.n)
        except (tarfile.TarError, zstandard.ZstdError, EOFError) as error:
            raise _BadArchiveError(
                f"{name} is truncated, damaged or not a tar archive ({first_line(error)}). "
                "Download or copy it again"
            ) from None


def _files(tar: tarfile.TarFile, name: str) -> Iterator[tarfile.TarInfo]:
    for count, member in enumerate(tar):
        if count == _MAX_MEMBERS:
            raise _BadArchiveError(f"{name} is beyond the limit of {_MAX_MEMBERS} files")
        if escapes(member.name) or not (member.isfile() or member.isdir()):
            raise _BadArchiveError(
                f"{member.name} in {name} is a link, a device or a path outside the archive, so "
                "it is refused. Use an archive of plain files"
            )
        if member.isfile():
            yield member


def _check_end(tar: tarfile.TarFile) -> None:
    """tarfile takes a cut between members for the end, but a real end is two blocks of zeros."""
    rest = tar.fileobj.read(_CHUNK_BYTES)
    if not rest or rest.strip(b"\0"):
        raise EOFError("no end marker")


def _innermost(folder: Path) -> Path:
    """Archives usually wrap their content in a folder or two."""
    entries = [path for path in folder.iterdir() if not path.name.startswith(".")]
    wraps = len(entries) == 1 and entries[0].is_dir() and entries[0].name != "shard_0"
    return _innermost(entries[0]) if wraps else folder
