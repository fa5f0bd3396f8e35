"""The keys that open the server: one from the settings, and those of a file that may change."""

import hashlib
import json
import logging
from pathlib import Path

from serve_app.errors import SettingsError
from serve_app.settings.api import KEY, ApiSettings

logger = logging.getLogger("serve_app.api")

_MOST_BYTES = 2**20


class Keys:
    """Holds digests, so the time that a comparison takes tells nothing of a key."""

    def __init__(self, settings: ApiSettings) -> None:
        self._fixed = {_digest(settings.api_key)} if settings.api_key else set()
        self._path = Path(settings.api_key_file).expanduser() if settings.api_key_file else None
        self._stamp = self._stamp_now()
        self._listed = read_keys(self._path) if self._path else set()

    def identify(self, token: str) -> str | None:
        """The id of a valid key: a one-way hash, and so the same in every ingress."""
        if self._path and (stamp := self._stamp_now()) != self._stamp:
            self._stamp = stamp
            self._listed = set()
            try:
                self._listed = read_keys(self._path)
            except SettingsError as error:
                logger.error("%s. Until it is mended, none of its keys is accepted", error)
        digest = _digest(token)
        if digest in self._fixed or digest in self._listed:
            return hashlib.sha256(b"key id" + digest).hexdigest()[:32]
        return None

    def _stamp_now(self) -> tuple[int, ...] | None:
        try:
            file = self._path.stat() if self._path else None
        except OSError:
            return None
        return (file.st_ino, file.st_size, file.st_ctime_ns) if file else None


def read_keys(path: Path) -> set[bytes]:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"api_key_file: {path} cannot be read: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise SettingsError(f"api_key_file: {path} is over the limit of {_MOST_BYTES:,} bytes")
    keys = set()
    for number, line in enumerate(data.decode(json.detect_encoding(data), "replace").splitlines()):
        if (key := line.strip()) and not key.startswith("#"):
            if not KEY.fullmatch(key):
                raise SettingsError(
                    f"api_key_file: line {number + 1} of {path} is not one key of printable ASCII"
                )
            keys.add(_digest(key))
    if not keys:
        raise SettingsError(f"api_key_file: {path} has no keys")
    return keys


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
