"""API keys: the one in the `api_key` setting, and those in `api_key_file`."""

import hashlib
import json
import logging
import re
from pathlib import Path
from typing import NamedTuple

from serve_app.errors import SettingsError
from serve_app.settings.api import KEY, ApiSettings

logger = logging.getLogger("serve_app.api")

_MOST_BYTES = 2**20
_LINE = re.compile(rf"({KEY.pattern})(?:\s+name=([\w.@-]{{1,64}}))?", re.ASCII)
"""A line of the key file: a key, and optionally `name=NAME`. The prefix is required so that a key
cannot be mistaken for a name, which would be logged."""


class Key(NamedTuple):
    """Identifies an API key without holding its secret."""

    id: str
    """A one-way hash of the key, which is the same in every ingress."""
    name: str = ""


NO_KEY = Key("")


class Keys:
    """The valid API keys. Only digests are kept, so a comparison's timing reveals no key."""

    def __init__(self, settings: ApiSettings) -> None:
        self._fixed = {_digest(settings.api_key): ""} if settings.api_key else {}
        self._path = Path(settings.api_key_file).expanduser() if settings.api_key_file else None
        self._stamp = self._stamp_now()
        self._listed = read_keys(self._path) if self._path else {}

    def identify(self, token: str) -> Key | None:
        """Return the key that matches a bearer token, or None if the token is not valid.

        The key file is read again whenever it has changed.
        """
        if self._path and (stamp := self._stamp_now()) != self._stamp:
            self._stamp = stamp
            self._listed = {}
            try:
                self._listed = read_keys(self._path)
            except SettingsError as error:
                logger.error("%s. No key in that file is accepted until this is fixed", error)
        digest = _digest(token)
        if (name := self._listed.get(digest, self._fixed.get(digest))) is None:
            return None
        return Key(_key_id(digest), name)

    def is_operators(self, key: Key) -> bool:
        """Return whether `key` is the operator's, which may see every key's usage.

        That is the key in `api_key`, or a key in the file whose name is `operator`.
        """
        return key.name == "operator" or key.id in map(_key_id, self._fixed)

    def _stamp_now(self) -> tuple[int, ...] | None:
        """Return a value that changes whenever the key file does, or None if there is no file."""
        try:
            file = self._path.stat() if self._path else None
        except OSError:
            return None
        return (file.st_ino, file.st_size, file.st_ctime_ns) if file else None


def read_keys(path: Path) -> dict[bytes, str]:
    """Read a key file, and map each key's digest to its name, which may be empty."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"api_key_file: {path} cannot be read: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise SettingsError(f"api_key_file: {path} is over the limit of {_MOST_BYTES:,} bytes")
    keys: dict[bytes, str] = {}
    lines = data.decode(json.detect_encoding(data), "replace").splitlines()
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        where = f"api_key_file: line {number} of {path}"
        if (found := _LINE.fullmatch(line)) is None:
            raise SettingsError(
                f"{where} is not one key of printable ASCII, optionally followed by name=NAME"
            )
        name = found[2] or ""
        if keys.setdefault(_digest(found[1]), name) != name:
            raise SettingsError(f"{where} repeats an earlier key with a different name")
    if any(_digest(name) in keys for name in keys.values()):
        raise SettingsError(f"api_key_file: {path} uses a key as a name, and names are logged")
    if not keys:
        raise SettingsError(f"api_key_file: {path} has no keys")
    return keys


def _key_id(digest: bytes) -> str:
    return hashlib.sha256(b"key id" + digest).hexdigest()[:32]


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
