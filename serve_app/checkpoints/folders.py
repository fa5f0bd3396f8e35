"""A model's files, in a folder on disk or in a repository on the Hugging Face Hub."""

import os
import re
from pathlib import Path

from serve_app.checkpoints.files import first_line
from serve_app.errors import CheckpointError

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_NAME = re.compile(r"\.(bin|pt|safetensors|gguf|json|npy|zip|tar|zstd?)$", re.IGNORECASE)
# Its main branch is the same model in float32, at twice the size.
_DEFAULT_REVISIONS = {"eleutherai/gpt-j-6b": "float16"}


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def local(self, name: str) -> Path | None:
        """The file, if it is on this machine already."""
        path = self.path / name
        return path if path.is_file() else None

    def fetch(self, name: str) -> Path | None:
        return self.local(name)

    def names(self) -> list[str]:
        return sorted(entry.name for entry in self.path.iterdir())

    def find(self, *names: str) -> Path | None:
        """The first of these alternatives that is at hand, or else that can be fetched."""
        found = (look(name) for look in (self.local, self.fetch) for name in names)
        return next(filter(None, found), None)


class HubFolder(Folder):
    """Downloads a file at a time. The hub's cache also remembers which files do not exist."""

    def __init__(self, repository: str, revision: str | None) -> None:
        self.repository = repository
        self.revision = revision or _DEFAULT_REVISIONS.get(repository.lower(), "main")
        self._commit: str | None = None

    def __str__(self) -> str:
        return self.repository

    def local(self, name: str) -> Path | None:
        cached = self._cached(name)
        return self._pin(cached, name) if isinstance(cached, str) else None

    def fetch(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        if self._cached(name) is not None:
            return self.local(name)
        try:
            path = hf_hub_download(self.repository, name, revision=self._commit or self.revision)
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:
            raise CheckpointError(self._explain(error, name)) from None
        return self._pin(path, name)

    def names(self) -> list[str]:
        from huggingface_hub import HfApi

        try:
            return HfApi().list_repo_files(self.repository, revision=self._commit or self.revision)
        except Exception as error:
            raise CheckpointError(self._explain(error, "its list of files")) from None

    def _cached(self, name: str) -> object:
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.repository, name, revision=self._commit or self.revision)

    def _pin(self, path: str, name: str) -> Path:
        """Later files must come from the first one's commit, even if the branch has moved."""
        self._commit = Path(path).parents[name.count("/")].name
        return Path(path)

    def _explain(self, error: Exception, name: str) -> str:
        from huggingface_hub import errors

        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self} has no revision '{self.revision}' on the Hugging Face Hub"
        if isinstance(error, errors.GatedRepoError):
            return f"{self} is gated: accept its terms on the Hugging Face Hub, and set HF_TOKEN"
        # The client reports a refusal that it does not recognise as a failure to connect.
        answers = (getattr(cause, "response", None) for cause in (error, error.__cause__))
        refused = any(getattr(answer, "status_code", 0) in (401, 403, 404) for answer in answers)
        if refused or isinstance(error, errors.HFValidationError):
            at = "" if self.revision == "main" else f" at revision '{self.revision}'"
            return (
                f"'{self}' is neither a folder here nor a model on the Hugging Face Hub{at}. "
                "Check the name; a private model needs HF_TOKEN"
            )
        return (
            f"'{self}' is not a folder here, and {name} is not cached and could not be fetched "
            f"from the Hugging Face Hub ({first_line(error.__cause__ or error)}). "
            "Check the name, the network and the free disk space"
        )


def locate(source: str, revision: str | None = None) -> Path | HubFolder:
    """A path that exists wins over a hub id with the same spelling."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if source and os.path.exists(path):  # noqa: PTH110 (pathlib's raises for an overlong name)
        if revision:
            raise CheckpointError(f"{source} is on disk, and only a hub model has revisions")
        return path
    if not _HUB_ID.fullmatch(source) or _FILE_NAME.search(source):
        raise CheckpointError(f"'{source}' does not exist. Give a folder, a file or a hub id")
    return HubFolder(source, revision)


def open_folder(source: str) -> Folder:
    """The folder or repository `source`, or the folder that holds the file `source`."""
    place = locate(source)
    if isinstance(place, Folder):
        return place
    return Folder(place if place.is_dir() else place.parent)
