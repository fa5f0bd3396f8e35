"""Reads a repository on the Hugging Face Hub, through the cache that transformers and `hf`
share.
"""

import errno
import json
import logging
import re
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import huggingface_hub
from huggingface_hub import constants, errors

from serve_app.checkpoints.sources.cache import cache_path
from serve_app.checkpoints.sources.commits import pinned_commits
from serve_app.checkpoints.sources.folders import Folder
from serve_app.checkpoints.sources.progress import ProgressBar
from serve_app.errors import CheckpointError, OutageError, first_line

logger = logging.getLogger(__name__)

T = TypeVar("T")

# GPT-J-6B's main branch is the same model in float32, at twice the size.
_DEFAULT_REVISIONS = {"eleutherai/gpt-j-6b": "float16"}
_TIMEOUT_S = 60
_TIMEOUT_IF_CACHED_S = 5
"""The deadline for looking up a cached branch. A lower HF_HUB_ETAG_TIMEOUT shortens it."""
_COMMIT = re.compile(r"[0-9a-f]{40}")
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)
_WEIGHTS = (".safetensors", ".bin", ".pt")
_OPTIONAL = (
    "config.json",
    "generation_config.json",
    "chat_template.jinja",
    "quantize_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "modules.json",
)


def _statuses(error: Exception) -> set[int]:
    """Return the HTTP statuses of an error and of its cause."""
    answers = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    return {answer.status_code for answer in answers if answer is not None}


def _is_refusal(error: Exception) -> bool:
    """Return whether the hub refused a request, so that trying again would not help.

    The client reports some refusals as failures to connect, so this goes by the HTTP status.
    """
    return bool(_statuses(error) & {401, 403, 404}) or isinstance(error, errors.HFValidationError)


def _write_note(path: Path, text: str) -> None:
    """Write a small file of the cache atomically. A read-only cache is left as it is."""
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}.tmp")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text)
        draft.replace(path)


class HubFolder(Folder):
    """One commit of a hub repository, whose files are downloaded as they are needed.

    The hub's cache also records which files do not exist, so those are asked for only once.
    """

    def __init__(self, repository: str, revision: str | None, subfolder: str = "") -> None:
        self.repository = repository
        self._prefix = f"{subfolder}/" if subfolder else ""
        self.revision = revision or _DEFAULT_REVISIONS.get(repository.lower(), "main")
        if not revision and constants.HF_HUB_OFFLINE and not self._cached_commit():
            self.revision = "main"  # The branch that transformers caches.
        branch = (repository, self.revision)
        self.commit: str = pinned_commits.get(branch) or self._current_commit()
        pinned_commits[branch] = self.commit
        if not self._cached_commit():  # There is no cached model to lose.
            self.mark_complete()

    def __str__(self) -> str:
        return f"{self.repository}/{self._prefix}".rstrip("/")

    def local(self, name: str) -> Path | None:
        cached = self._in_cache(name)
        return Path(cached) if isinstance(cached, str) else None

    def version(self, name: str) -> str | None:
        """Return the hub's hash of a file, which is also the file's name in the cache."""
        if path := self.local(name):
            # A cache that was copied without its links has lost the hash, so use the commit.
            return path.readlink().name if path.is_symlink() else self.commit
        return self._ask(name, partial(self._etag, name)) if self._may_have(name) else None

    def fetch(self, name: str) -> Path | None:
        if self._may_have(name):
            # Fetch these first: with cached weights, an outage would make them seem absent.
            if name.endswith(_WEIGHTS):
                for optional in _OPTIONAL:
                    self.find(optional)
            self._ask(name, partial(self._download, name))
        return self.local(name)

    def find_optional(self, *names: str) -> Path | None:
        """Treat an uncached file as absent when the hub is unreachable, as transformers does."""
        with suppress(CheckpointError):
            return self.find(*names)
        return None

    def names(self) -> list[str]:
        """List the files. A commit's list never changes, so the hub is asked for it only once."""
        if names := self._cached_names():
            return names
        api = huggingface_hub.HfApi()
        listing = partial(api.list_repo_files, self.repository, revision=self.commit)
        paths = self._ask("its list of files", listing)
        _write_note(self._listing_note(), json.dumps(paths))
        return self._within(paths)

    def mark_complete(self) -> None:
        """Point the cache's branch at this commit, which then serves when the hub is unreachable.

        huggingface_hub moves the branch before any download, and so loses the cached model if the
        download fails.
        """
        if self._cached_commit() != self.commit:
            folder = "--".join(["models", *self.repository.split("/")])
            _write_note(Path(constants.HF_HUB_CACHE, folder, "refs", self.revision), self.commit)

    def _in_cache(self, name: str) -> object:
        """Return a file's cached path, a marker if it is known to be absent, or else None."""
        return huggingface_hub.try_to_load_from_cache(
            self.repository, self._prefix + name, revision=self.commit
        )

    def _may_have(self, name: str) -> bool:
        """Return whether a file is neither cached nor known to be absent."""
        return self._in_cache(name) is None and name in (self._cached_names() or [name])

    def _within(self, paths: Iterable[str]) -> list[str]:
        """Return the paths that are inside the subfolder, relative to it."""
        return [path.removeprefix(self._prefix) for path in paths if path.startswith(self._prefix)]

    def _current_commit(self) -> str:
        """Return the commit that the hub has for the revision, or the cached one in an outage."""
        cached = self._cached_commit()
        if cached and (cached == self.revision or constants.HF_HUB_OFFLINE):
            return cached
        timeout = min(_TIMEOUT_IF_CACHED_S, constants.HF_HUB_ETAG_TIMEOUT) if cached else _TIMEOUT_S
        try:
            found = huggingface_hub.HfApi().model_info(
                self.repository, revision=self.revision, timeout=timeout
            )
            if not (commit := _COMMIT.fullmatch(str(found.sha))):
                raise ValueError("its answer names no commit")
            return commit[0]
        except Exception as error:
            if not cached or _is_refusal(error):
                raise self._explain(error, "config.json") from None
            logger.warning(
                "Using the cached copy of %s, since the Hugging Face Hub cannot be reached (%s)",
                self,
                first_line(error),
            )
            return cached

    def _cached_commit(self) -> str | None:
        with suppress(errors.RevisionResolutionError, errors.HFValidationError):
            found = huggingface_hub.HfApi().resolve_revision(
                self.repository, revision=self.revision, local_files_only=True
            )
            return found.resolved
        return None

    def _cached_names(self) -> list[str]:
        """Return the file list that `hf download` or `names` cached, or an empty list.

        `hf download` records no absent files, so only its list tells offline which files exist.
        """
        with suppress(errors.CachedRepoTreeNotFoundError):
            tree = huggingface_hub.get_cached_repo_tree(self.repository, revision=self.commit)
            return self._within(file.path for file in tree)
        with suppress(OSError, ValueError):
            return self._within(json.loads(self._listing_note().read_text()))
        return []

    def _listing_note(self) -> Path:
        return cache_path("listings", f"{self.repository} {self.commit}")

    def _etag(self, name: str) -> str | None:
        url = huggingface_hub.hf_hub_url(self.repository, self._prefix + name, revision=self.commit)
        try:
            return huggingface_hub.get_hf_file_metadata(url).etag
        except errors.HfHubHTTPError as error:
            if 404 not in _statuses(error):
                raise
            return None

    def _download(self, name: str) -> None:
        try:
            huggingface_hub.hf_hub_download(
                self.repository, self._prefix + name, revision=self.commit, tqdm_class=ProgressBar
            )
        except errors.EntryNotFoundError as error:
            # A mirror's 404 lacks the header by which the client knows that a file is absent.
            if 404 not in _statuses(error):
                raise

    def _ask(self, what: str, question: Callable[[], T]) -> T:
        try:
            return question()
        except Exception as error:
            raise self._explain(error, what) from None

    def _explain(self, error: Exception, name: str) -> CheckpointError:
        """Turn the client's error into ours: an OutageError if trying again could help."""
        if isinstance(error, errors.RevisionNotFoundError):
            return CheckpointError(
                f"{self} has no revision '{self.revision}' on the Hugging Face Hub"
            )
        if isinstance(error, errors.GatedRepoError):
            return CheckpointError(
                f"{self} is gated: accept its terms on the Hugging Face Hub, and set HF_TOKEN"
            )
        if _is_refusal(error):
            at = "" if self.revision == "main" else f" at revision '{self.revision}'"
            return CheckpointError(
                f"'{self}' is neither a folder here nor a model on the Hugging Face Hub{at}. "
                "Check the name; a private model needs HF_TOKEN"
                + (". HF_HUB_OFFLINE=1 uses the cached copy" if self._cached_commit() else "")
            )
        lasting = constants.HF_HUB_OFFLINE or getattr(error, "errno", None) in _DISK_FAULTS
        return (CheckpointError if lasting else OutageError)(
            f"'{self}' is not a folder here, and {name} is not cached and could not be fetched "
            f"from the Hugging Face Hub ({first_line(error.__cause__ or error)}). "
            "Check the name, the network and the free disk space"
        )
