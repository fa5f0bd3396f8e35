"""HTTP downloads that resume where an earlier attempt or process stopped."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import requests
import tenacity

from serve_app.checkpoints.sources.atomic import check_space
from serve_app.checkpoints.sources.progress import ProgressBar
from serve_app.errors import CheckpointError, OutageError
from serve_app.settings.resolve import public_name

T = TypeVar("T")

_ATTEMPTS = 4
_FIRST_PAUSE_S = 0.25
_TIMEOUT_S = 60
_IMPATIENT_TIMEOUT_S = 10
_PROBED_BYTES = 64
_CHUNK_BYTES = 64 << 10


class RefusedError(CheckpointError):
    """An HTTP 4xx answer, which a retry would not change."""

    status = 0


class RemoteFile(NamedTuple):
    version: str
    """The ETag or modification time, and the size. Empty if the server gives no ETag or time."""
    start: bytes
    is_page: bool


def probe(url: str, *, patient: bool) -> RemoteFile:
    """Read a URL's ETag or modification time, its size and its first bytes.

    Unless `patient`, try once with a short timeout. This uses GET with a range, because a signed
    URL allows no other method.
    """
    timeout, attempts = (_TIMEOUT_S, _ATTEMPTS) if patient else (_IMPATIENT_TIMEOUT_S, 1)
    return _retrying(url, lambda: _first_bytes(url, timeout), attempts, progress=lambda: 0)


def download(url: str, target: Path) -> None:
    """Download a URL to `target`, which appears only when it is complete."""
    partial, version = (target.with_name(f".{target.name}.{end}") for end in ("partial", "version"))
    partial.touch()
    version.touch()
    _retrying(
        url, lambda: _resume(url, partial, version), _ATTEMPTS, lambda: partial.stat().st_size
    )
    partial.replace(target)
    version.unlink()


def _retrying(url: str, attempt: Callable[[], T], attempts: int, progress: Callable[[], int]) -> T:
    """Call `attempt` until it succeeds, or fails `attempts` times in a row with no progress."""
    furthest = progress()
    while_stuck = tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda error: isinstance(error, requests.RequestException) and progress() <= furthest
        ),
        stop=tenacity.stop_after_attempt(attempts),
        wait=tenacity.wait_exponential(_FIRST_PAUSE_S),
        reraise=True,
    )
    while True:
        try:
            return while_stuck(attempt)
        except requests.RequestException as error:
            if (size := progress()) > furthest:
                furthest = size
                continue
            answer = error.response
            cause = type(error).__name__ if answer is None else f"HTTP {answer.status_code}"
            malformed = isinstance(error, ValueError)
            raise (CheckpointError if malformed else OutageError)(
                f"{public_name(url)} could not be downloaded ({cause}). Check the address and "
                "the network; running the same command again resumes the download"
            ) from None


def _first_bytes(url: str, timeout: float) -> RemoteFile:
    headers = {"Accept-Encoding": "identity", "Range": f"bytes=0-{_PROBED_BYTES - 1}"}
    with requests.get(url, headers=headers, stream=True, timeout=timeout) as response:
        _check_status(url, response)
        found = response.headers
        size = found.get("Content-Range", "").partition("/")[2] or found.get("Content-Length")
        tag = found.get("ETag") or found.get("Last-Modified")
        return RemoteFile(
            version=f"{tag} {size}" if tag else "",
            start=next(response.iter_content(_PROBED_BYTES), b""),
            is_page=found.get("Content-Type", "").startswith("text/html"),
        )


def _check_status(url: str, response: requests.Response) -> None:
    status = response.status_code
    if 400 <= status < 500 and status not in (408, 429):
        advice = "Check the address"
        if status in (400, 401, 403):
            advice += ", or renew its signature: the download will then resume"
        error = RefusedError(f"{public_name(url)} answered HTTP {status}. {advice}")
        error.status = status
        raise error
    response.raise_for_status()


def _resume(url: str, partial: Path, version: Path) -> None:
    """Append the rest of the file to `partial`, or start again if the file has changed."""
    have = partial.stat().st_size
    known = version.read_text()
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
        _check_status(url, response)
        if status != 206:
            have = partial.write_bytes(b"")
            version.write_text(_version(response))
        _append(response, partial, have, public_name(url))


def _version(response: requests.Response) -> str:
    """Return the validator for If-Range: the ETag, or Last-Modified if the ETag is weak."""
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
