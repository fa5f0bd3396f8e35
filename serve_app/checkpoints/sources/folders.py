"""The interface to a model's files, and its implementation for a local folder."""

import os
import re
from contextlib import suppress
from pathlib import Path

from serve_app.errors import CheckpointError

URL = re.compile(r"https?://", re.IGNORECASE)
BUCKET = re.compile(r"(s3|gs)://", re.IGNORECASE)
ARCHIVE = re.compile(r"\.(tar|tgz|tar\.gz|zstd?)$", re.IGNORECASE)
WEIGHTS = re.compile(r"\.(bin|pt|safetensors|gguf|index\.json)$", re.IGNORECASE)
TRAINERS_CHECKPOINT = re.compile(r"checkpoint-[0-9]{1,18}")
_VOCABULARIES = ("tokenizer.json", "vocab.json")
_SENTENCEPIECE_FILES = ("spiece.model", "tokenizer.model")
"""The usual names, which are tried even in a folder that cannot be listed."""
_OTHER_VOCABULARIES = (".model", ".spm", ".tiktoken", "vocab.txt")
_TOKENIZER_FILES = (
    *_VOCABULARIES,
    *_SENTENCEPIECE_FILES,
    "merges.txt",
    "added_tokens.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


class Folder:
    """A local folder of model files. Subclasses read the hub, buckets and URLs."""

    chosen: str | None = None
    """The weights file that a remote source names, which is read in place of the default file."""
    commit: str | None = None
    """The commit that a hub repository is read at."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def local(self, name: str) -> Path | None:
        """Return a file's path if the file is already on this machine."""
        path = self.path / name
        # Look in the parent folder if a Trainer's checkpoint-N lacks the tokenizer: training
        # scripts save it there.
        if name in _TOKENIZER_FILES and TRAINERS_CHECKPOINT.fullmatch(self.path.name):
            has_own = any((self.path / one).is_file() for one in (name, *_VOCABULARIES))
            path = path if has_own else self.path.parent / name
        return path if path.is_file() else None

    def fetch(self, name: str) -> Path | None:
        """Return a file's local path, downloading it if need be, or None if it does not exist."""
        return self.local(name)

    def version(self, name: str) -> str | None:
        """Return a remote file's ETag or a similar hash, without downloading the file.

        Return None if the file does not exist, or if the folder is local.
        """
        return None

    def names(self) -> list[str]:
        return sorted(entry.name for entry in self.path.iterdir())

    def find(self, *names: str) -> Path | None:
        """Return the first of these files that is local, or else the first that downloads."""
        found = (look(name) for look in (self.local, self.fetch) for name in names)
        return next(filter(None, found), None)

    def find_optional(self, *names: str) -> Path | None:
        """Like `find`, for files that most folders lack.

        If the hub is unreachable, a hub folder returns None for an uncached file instead of
        raising.
        """
        return self.find(*names)

    def other_vocabularies(self) -> list[Path]:
        """Return the folder's SentencePiece, tiktoken and WordPiece vocabulary files."""
        listed = []
        with suppress(CheckpointError, OSError):
            listed = [name for name in self.names() if name.endswith(_OTHER_VOCABULARIES)]
        found = (*map(self.find, listed), *map(self.find_optional, _SENTENCEPIECE_FILES))
        return sorted(set(filter(None, found)))

    def require(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise CheckpointError(f"{self} has no file {name}. Check its name")
        return path

    def mark_complete(self) -> None:
        """Record that every needed file has been fetched, so that this revision loads offline."""

    def as_whole(self) -> Path | None:
        """Download a remote folder that cannot be read file by file, and return its path.

        Return None for any other folder.
        """
        return None


def on_disk(source: str) -> Path | None:
    """Return `source` as a path, with `~` expanded, if it exists on this machine."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises for an unknown user)
    found = source and os.path.exists(path)  # noqa: PTH110 (pathlib's raises for an overlong name)
    return path if found else None
