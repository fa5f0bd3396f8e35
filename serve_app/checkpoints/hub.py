"""A repository on the Hugging Face Hub, through the cache that transformers and `hf` share."""

from pathlib import Path

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_cached_repo_tree,
    hf_hub_download,
    try_to_load_from_cache,
)

from serve_app.checkpoints.files import first_line
from serve_app.checkpoints.folders import Folder
from serve_app.checkpoints.progress import ProgressBar
from serve_app.errors import CheckpointError

# Its main branch is the same model in float32, at twice the size.
_DEFAULT_REVISIONS = {"eleutherai/gpt-j-6b": "float16"}


class HubFolder(Folder):
    """Downloads a file at a time. The hub's cache also remembers which files do not exist."""

    def __init__(self, repository: str, revision: str | None) -> None:
        self.repository = repository
        self.revision = revision or _DEFAULT_REVISIONS.get(repository.lower(), "main")
        self._commit: str | None = None
        if not revision and constants.HF_HUB_OFFLINE and not self.local("config.json"):
            self.revision = "main"  # What transformers caches.

    def __str__(self) -> str:
        return self.repository

    def local(self, name: str) -> Path | None:
        cached = self._cached(name)
        return self._pin(cached, name) if isinstance(cached, str) else None

    def fetch(self, name: str) -> Path | None:
        if self._cached(name) is not None or self._known_to_lack(name):
            return self.local(name)
        try:
            revision = self._commit or self.revision
            path = hf_hub_download(self.repository, name, revision=revision, tqdm_class=ProgressBar)
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:
            raise CheckpointError(self._explain(error, name)) from None
        return self._pin(path, name)

    def find_optional(self, *names: str) -> Path | None:
        """Out of the hub's reach, the cache is all that there is, as it is for transformers."""
        try:
            return self.find(*names)
        except CheckpointError:
            if self._commit is None:
                raise
            return None

    def names(self) -> list[str]:
        try:
            return HfApi().list_repo_files(self.repository, revision=self._commit or self.revision)
        except Exception as error:
            raise CheckpointError(self._explain(error, "its list of files")) from None

    def _cached(self, name: str) -> object:
        return try_to_load_from_cache(self.repository, name, revision=self._commit or self.revision)

    def _known_to_lack(self, name: str) -> bool:
        """`hf download` keeps the repository's list of files, and no note of each absent one."""
        try:
            files = get_cached_repo_tree(self.repository, revision=self._commit or self.revision)
        except (errors.CachedRepoTreeNotFoundError, errors.HFValidationError):
            return False
        return all(file.path != name for file in files)

    def _pin(self, path: str, name: str) -> Path:
        """Later files must come from the first one's commit, even if the branch has moved."""
        self._commit = Path(path).parents[name.count("/")].name
        return Path(path)

    def _explain(self, error: Exception, name: str) -> str:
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
