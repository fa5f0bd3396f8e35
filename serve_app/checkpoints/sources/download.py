"""A download over HTTP that goes on from where an earlier attempt, or process, stopped."""

import re
import time
from pathlib import Path

import requests

from serve_app.checkpoints.sources.atomic import check_space
from serve_app.checkpoints.sources.progress import ProgressBar
from serve_app.errors import CheckpointError, OutageError
from serve_app.settings.resolve import public_name

_ATTEMPTS = 4
_FIRST_PAUSE_S = 0.25
_TIMEOUT_S = 60
_CHUNK_BYTES = 64 << 10


def download(url: str, target: Path) -> None:
    """Gives up after a few attempts in a row that get no further."""
    partial, version = target.with_suffix(".partial"), target.with_suffix(".version")
    partial.touch()
    version.touch()
    failures = furthest = 0
    while True:
        try:
            _resume(url, partial, version)
            break
        except requests.RequestException as error:
            size = partial.stat().st_size
            failures, furthest = (0, size) if size > furthest else (failures + 1, furthest)
            if failures == _ATTEMPTS:
                answer = error.response
                cause = type(error).__name__ if answer is None else f"HTTP {answer.status_code}"
                malformed = isinstance(error, ValueError)
                raise (CheckpointError if malformed else OutageError)(
                    f"{public_name(url)} could not be downloaded ({cause}). Check the address and "
                    "the network; the same command goes on from where this one stopped"
                ) from None
            time.sleep(_FIRST_PAUSE_S * 2**failures)
    partial.replace(target)
    version.unlink()


def _resume(url: str, partial: Path, version: Path) -> None:
    have, known = partial.stat().st_size, version.read_text()
    headers = {"Accept-Encoding": "identity"}
    if have and known:
        headers |= {"Range": f"bytes={have}-", "If-Range": known}
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_S) as response:
        status = response.status_code
        span = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
        continues = span and int(span[1]) == have and _version(response) in (known, "")
        if status == 416 and response.headers.get("Content-Range") == f"bytes */{have}":
            return
        if status == 416 or (status == 206 and not continues):
            version.write_text("")
            raise requests.HTTPError(response=response)
        if 400 <= status < 500 and status not in (408, 429):
            raise CheckpointError(f"{public_name(url)} answered HTTP {status}. Check the address")
        response.raise_for_status()
        if status != 206:
            have = partial.write_bytes(b"")
            version.write_text(_version(response))
        _append(response, partial, have, public_name(url))


def _version(response: requests.Response) -> str:
    """What tells one upload from the next. A weak ETag may not be used with ranges."""
    tag = response.headers.get("ETag", "W/")
    return response.headers.get("Last-Modified", "") if tag.startswith("W/") else tag


def _append(response: requests.Response, partial: Path, have: int, name: str) -> None:
    length = response.headers.get("Content-Length", "")
    rest = int(length) if length.isdecimal() else 0
    check_space(partial.parent, rest, name)
    total = have + rest if rest else None
    bar = ProgressBar(desc="Downloading", total=total, initial=have)
    with bar, partial.open("ab") as file:
        for chunk in response.iter_content(_CHUNK_BYTES):
            bar.update(file.write(chunk))
