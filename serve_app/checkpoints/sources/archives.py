"""Unpacks tar archives, from disk or from a URL, into the cache. Each is unpacked once."""

import re
import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from serve_app.checkpoints.formats.files import escapes, read_magic
from serve_app.checkpoints.formats.ggml_header import is_ggml
from serve_app.checkpoints.sources.atomic import atomic_folder, check_space
from serve_app.checkpoints.sources.cache import cache_path, locked, storing
from serve_app.checkpoints.sources.download import download
from serve_app.checkpoints.sources.progress import ProgressBar
from serve_app.checkpoints.sources.urls import url_version
from serve_app.errors import CheckpointError, first_line
from serve_app.settings.resolve import public_name

_ZSTD_MAGIC = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_MAX_MEMBERS = 100_000
_CHUNK_BYTES = 4 << 20


def unpacked(source: str | Path) -> Path:
    """Extract an archive into the cache, unless it is there, and return the extracted folder.

    A Path is a local file, and a str is a URL to download.
    """
    if isinstance(source, Path):
        status = source.stat()
        name = str(source)
        key = f"{source.resolve()} {status.st_size} {status.st_mtime_ns}"
    else:
        name = public_name(source)
        key = url_version(source)
    folder = cache_path("archives", key)
    if not folder.exists():
        with storing(name), locked(folder):
            if not folder.exists():
                _fill(folder, source, name)
    return _innermost(folder)


def _fill(folder: Path, source: str | Path, name: str) -> None:
    if isinstance(source, Path):
        _extract(source, folder, name)
        return
    archive = folder.with_suffix(".download")
    if not archive.exists():
        download(source, archive)
    try:
        if is_ggml(archive):  # The URL of a ggml file need not end in .bin.
            with atomic_folder(folder) as into:
                archive.rename(into / "ggml.bin")
        else:
            _extract(archive, folder, name)
    except _BadArchiveError:
        archive.unlink()
        raise
    archive.unlink(missing_ok=True)


class _BadArchiveError(CheckpointError):
    """The archive itself is at fault, so its download is deleted. After a full disk it is kept."""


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
                for member in _files(tar, name):
                    check_space(into, member.size, f"{member.name} in {name}")
                    _copy(tar, member, into / member.name)
                    bar.update(file.tell() - bar.n)
                _check_end(tar)
            bar.update(bar.total - bar.n)
        except (tarfile.TarError, zstandard.ZstdError, EOFError) as error:
            raise _BadArchiveError(
                f"{name} is truncated, damaged or not a tar archive ({first_line(error)}). "
                "Download or copy it again"
            ) from None


def _files(tar: tarfile.TarFile, name: str) -> Iterator[tarfile.TarInfo]:
    """Yield an archive's plain files, and raise for links, devices and paths that lead outside."""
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


def _copy(tar: tarfile.TarFile, member: tarfile.TarInfo, target: Path) -> None:
    """Copy a member's bytes, ignoring the owner, mode and times that the archive records."""
    content = tar.extractfile(member)
    assert content is not None
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as file:
        shutil.copyfileobj(content, file, _CHUNK_BYTES)


def _check_end(tar: tarfile.TarFile) -> None:
    """Raise EOFError unless the archive ends in blocks of zeros, as a complete one does.

    tarfile mistakes an archive that was cut between two members for a complete one.
    """
    rest = tar.fileobj.read(_CHUNK_BYTES)
    if not rest or rest.strip(b"\0"):
        raise EOFError("no end marker")


def _innermost(folder: Path) -> Path:
    """Descend through the single folders in which archives usually wrap their content."""
    entries = [path for path in folder.iterdir() if not path.name.startswith(".")]
    wraps = len(entries) == 1 and entries[0].is_dir() and entries[0].name != "shard_0"
    return _innermost(entries[0]) if wraps else folder
