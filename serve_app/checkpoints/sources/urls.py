"""Reads files at http(s) URLs. They are cached by address and ETag, ignoring any signature."""

import logging
import re
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from serve_app.checkpoints.formats.files import escapes
from serve_app.checkpoints.sources.cache import cache_path, locked, storing
from serve_app.checkpoints.sources.download import RefusedError, download, probe
from serve_app.checkpoints.sources.folders import Folder
from serve_app.errors import CheckpointError, OutageError
from serve_app.settings.resolve import public_name

logger = logging.getLogger(__name__)

# The query parameters of signed URLs: S3's, CloudFront's, Google's, Azure's and the usual others.
_SIGNING = re.compile(
    r"x-amz-.*|awsaccesskeyid|policy|key-pair-id|x-goog-.*|googleaccessid"
    r"|s(e|t|p|v|r|s|rt|i|ip|pr|ig)|sk(oid|tid|t|e|s|v)|signature|expires|(access_)?token|jwt",
    re.IGNORECASE,
)
_TEXT_FILES = (".json", ".txt", ".jinja")
_ABSENT = ""


def unsigned(url: str) -> str:
    """Return a URL without its password and signature, which change when they are renewed."""
    kept = [
        parameter
        for parameter in urlsplit(url).query.split("&")
        if not _SIGNING.fullmatch(parameter.partition("=")[0])
    ]
    return f"{public_name(url)}?{'&'.join(kept)}"


def url_version(url: str) -> str:
    """Return a cache key that changes with each upload of the file at a URL.

    If the server fails or refuses, return the last known key. A 404 or 410 is always an error.
    """
    known = _last_version(url)
    try:
        remote = probe(url, patient=not known)
    except CheckpointError as error:
        # Any other refusal may mean only that the signature has expired.
        is_gone = isinstance(error, RefusedError) and error.status in (404, 410)
        if is_gone or not known:
            raise
        logger.warning("Using the cached copy, if there is one, since %s", error)
        return known
    return _record_version(url, remote.version)


class UrlFolder(Folder):
    """The file at a URL and the files beside it, which are requested with the same query string."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._address = urlsplit(url)
        self._directory, _, name = self._address.path.rpartition("/")
        self._name = Path(unquote(name)).name
        self._versions: dict[str, str] = {}
        self._reachable = True

    def __str__(self) -> str:
        return public_name(self._url_of(""))

    def names(self) -> list[str]:
        return [self._name]

    def version(self, name: str) -> str | None:
        if name not in self._versions:
            ask = url_version if name == self._name else self._neighbour_version
            self._versions[name] = ask(self._url_of(name))
        return self._versions[name] or None

    def local(self, name: str) -> Path | None:
        path = self._cached(name)
        return path if path and path.is_file() else None

    def fetch(self, name: str) -> Path | None:
        if (target := self._cached(name)) is None:
            return None
        with storing(f"{name} of {self}"), locked(target.parent):
            if not target.exists():
                target.parent.mkdir(exist_ok=True)
                download(self._url_of(name), target)
        return target

    def _cached(self, name: str) -> Path | None:
        version = None if escapes(name) else self.version(name)
        return cache_path("downloads", version) / Path(name).name if version else None

    def _url_of(self, name: str) -> str:
        if name == self._name:
            return self._url
        return self._address._replace(path=f"{self._directory}/{quote(name)}").geturl()

    def _neighbour_version(self, url: str) -> str:
        """Return the cache key of another file in the URL's directory, or else `_ABSENT`."""
        known = _last_version(url)
        if known is not None and not self._reachable:
            return known
        try:
            remote = probe(url, patient=known is None)
        except RefusedError as error:
            # A signature may cover one file or have expired, so only a 404 means a removal.
            return known if known and error.status != 404 else _record_version(url, None)
        except OutageError:
            if known is None:
                raise
            self._reachable = False
            return known
        # Some servers answer any file name with an HTML page or the weights. Count that as absent.
        is_weights = urlsplit(url).path.endswith(_TEXT_FILES) and b"\0" in remote.start
        return _record_version(url, None if remote.is_page or is_weights else remote.version)


def _last_version(url: str) -> str | None:
    """Return the cache key last recorded for a URL, or None if the URL is new."""
    note = cache_path("urls", unsigned(url))
    if not note.exists():
        return None
    with storing(public_name(url)):
        return note.read_text()


def _record_version(url: str, server_version: str | None) -> str:
    """Make a URL's cache key from `server_version`, save the key on disk, and return it.

    `server_version` is the file's ETag or modification time, with its size. None marks an absent
    file. If it is empty, the key is made from the whole URL, signature included.
    """
    version = _ABSENT
    if server_version is not None:
        key = f"{unsigned(url)} {server_version}" if server_version else url
        version = cache_path("downloads", key).name
    if version != _last_version(url):
        note = cache_path("urls", unsigned(url))
        with storing(public_name(url)), locked(note):
            draft = note.with_suffix(".new")
            draft.write_text(version)
            draft.replace(note)
    return version
