"""Helpers that read single files, and give one clear error for a bad file."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from serve_app.errors import CheckpointError, first_line

UNQUANTISED_ADVICE = (
    "Use the model's 16- or 32-bit weights; quantize= then serves them in fewer bits"
)
GGUF_ADVICE = (
    "is in one of llama.cpp's formats (GGUF, ggjt or ggmf), which are not supported. "
    "Use the weights it was made from"
)
_GGUF_MAGIC = (b"GGUF", b"fmgg", b"tjgg")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any parser's exception into a CheckpointError that names the file."""
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing. Download or copy it again") from None
    except (PermissionError, IsADirectoryError) as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from None
    except Exception as error:
        raise CheckpointError(
            f"{path} is truncated or damaged ({first_line(error)}). Download or copy it again"
        ) from None


def escapes(name: str) -> bool:
    """Return whether a name from an index or an archive would lead out of its folder."""
    path = PureWindowsPath(name)  # This class knows both systems' separators and roots.
    return bool(path.anchor) or ".." in path.parts


def read_magic(path: Path) -> bytes:
    """Return a file's first 64 bytes. Raise if it is a Git LFS pointer or a llama.cpp file."""
    with reading(path), path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder"
        )
    if start.startswith(_GGUF_MAGIC):
        raise CheckpointError(f"{path} {GGUF_ADVICE}")
    return start


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    read_magic(path)
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return value


def some(names: Iterable[str]) -> str:
    """Join the first three names for an error message, and count the rest."""
    listed = list(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")
