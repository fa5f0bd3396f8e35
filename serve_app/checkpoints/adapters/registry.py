"""The registry of the adapters in `adapters_dir`, which a server and `LLM` both use.

A folder is prepared when it is first asked for, and again when it has changed. If that fails, its
last good version keeps serving.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from serve_app.checkpoints.adapters.places import AdapterFolder
from serve_app.checkpoints.identity import identify_adapter
from serve_app.errors import CheckpointError, OutageError
from serve_app.protocol.model_info import AdapterInfo, AdapterStatus, ModelInfo

logger = logging.getLogger(__name__)

Weights = TypeVar("Weights")

_SECONDS_AFTER_REPLACEMENT = 3600
"""How long replaced weights are kept, since a request that began under them may be resumed."""
_SECONDS_BETWEEN_RENAMES = 2
"""How long to wait for a known folder that is missing. A folder is replaced by two renames, so it
may be about to return."""
_SECONDS_BEFORE_RETRY = 30
_POLL_SECONDS = 0.05
_ATTEMPTS = 3
_PREPARED_AT_ONCE = 2
"""The most adapters that are read at once. Each is held in float32 meanwhile, so a hundred could
exhaust memory."""


@dataclass
class _Entry:
    """The state of one adapter folder that a request has named."""

    served: AdapterInfo | None = None
    """The last version that loaded."""
    tried: str | None = None
    """The hash of the files that were last prepared, whether or not that succeeded."""
    error: str | None = None
    """Why those files failed to load, if they did."""
    history: AdapterStatus = field(default_factory=AdapterStatus)
    """The times of its last load and its last failure."""
    retry_at: float = math.inf
    lock: threading.Lock = field(default_factory=threading.Lock)

    def is_current(self, identity: str) -> bool:
        return identity == self.tried and time.monotonic() < self.retry_at


class AdapterRegistry(Generic[Weights]):
    """Loads the adapters in `adapters_dir` on demand, and holds their weights. It is thread-safe.

    A folder's files may be replaced while it is served. Each content that loads is a version.
    """

    def __init__(
        self, model: ModelInfo, prepare: Callable[[str, str], tuple[AdapterInfo, Weights]]
    ) -> None:
        """`prepare` reads an adapter from its name and folder, or raises OutageError."""
        self._listed = model.adapters
        self._prepare = prepare
        place = model.settings.adapters_dir
        self._folder = AdapterFolder(place, model.working_folder) if place else None
        self._entries: dict[str, _Entry] = {}
        self._weights: dict[AdapterInfo, Weights] = {}
        self._replaced_at: dict[AdapterInfo, float] = {}
        self._logged: set[tuple[str, str]] = set()
        self._preparing = threading.Semaphore(_PREPARED_AT_ONCE)

    def find(self, name: str) -> AdapterInfo | None:
        """Return the adapter in the folder `name`, preparing it first if its files have changed.

        The result is None if there is no such folder, and has a `fault` if no version has loaded.
        """
        self._drop_old_weights()
        if name in self._listed or not (source := self._source(name)):
            if gone := self._entries.pop(name, None):
                self._retire(gone)
            return None
        entry = self._entries.setdefault(name, _Entry())
        with entry.lock:
            for _ in range(_ATTEMPTS):  # The files may change again while they are read.
                identity = _identify(source)
                if identity is None or entry.is_current(identity):
                    break
                self._load(name, source, entry, identity)
        return entry.served or AdapterInfo(name=name, fault=self._fault(name, entry))

    def refresh(self) -> None:
        """Prepare again each adapter that has been used and whose files have changed since."""
        for name in list(self._entries):
            self.find(name)

    def weights(self, adapter: AdapterInfo) -> Weights | None:
        """Return the weights of this version of an adapter, or None if they are no longer held."""
        if adapter not in self._weights:
            self.find(adapter.name)  # This process may have restarted and lost the weights.
        return self._weights.get(adapter)

    def statuses(self) -> dict[str, AdapterStatus]:
        """Return the status of every folder, without preparing any."""
        if self._folder is None:
            return {}
        sources = self._folder.sources()
        problems = self._folder.problems()
        for name in sources.keys() & self._listed.keys():
            problems[name] = f"the setting adapters lists another {name}, which is served instead"
        logged = self._logged
        self._logged = set(problems.items())
        for _, problem in sorted(problems.items() - logged):
            logger.error("In adapters_dir, %s", problem)
        statuses = {}
        for name in sorted({*sources, *problems}):
            entry = self._entries.get(name, _Entry())
            version = entry.served.version if entry.served else None
            error = problems.get(name) or entry.error
            statuses[name] = entry.history._replace(version=version, error=error)
        return statuses

    def _source(self, name: str) -> str | None:
        """Return the folder's path, waiting briefly for a known folder that is being replaced."""
        deadline = time.monotonic() + _SECONDS_BETWEEN_RENAMES
        while self._folder:
            source = self._folder.source_of(name)
            if source or name not in self._entries or time.monotonic() > deadline:
                return source
            time.sleep(_POLL_SECONDS)
        return None

    def _load(self, name: str, source: str, entry: _Entry, identity: str) -> None:
        retry_at = math.inf
        started = time.monotonic()
        try:
            with self._preparing:
                adapter, weights = self._prepare(name, source)
        except OutageError as error:  # Such as a lack of memory, which may pass.
            logger.error("The adapter %s could not be prepared: %s", name, error)
            adapter = AdapterInfo(name=name, fault="the server's log says why")
            retry_at = time.monotonic() + _SECONDS_BEFORE_RETRY
        if _identify(source) != identity:
            return  # What was read may be one version's config with another's weights.
        entry.tried = identity
        entry.error = adapter.fault
        entry.retry_at = retry_at
        if adapter.fault:
            entry.history = entry.history._replace(
                last_failure=adapter.fault, failed_at=time.time()
            )
            kept = ", so its last good version keeps serving" if entry.served else ""
            logger.error("The adapter %s cannot be loaded%s: %s", name, kept, adapter.fault)
            return
        self._retire(entry)
        self._replaced_at.pop(adapter, None)
        self._weights[adapter] = weights
        entry.served = adapter
        seconds = time.monotonic() - started
        entry.history = entry.history._replace(loaded_at=time.time(), load_seconds=seconds)
        logger.info("The adapter %s now serves version %s", name, adapter.version[:8])

    def _fault(self, name: str, entry: _Entry) -> str:
        problems = self._folder.problems() if self._folder else {}
        return problems.get(name) or entry.error or "its files are still being written"

    def _retire(self, entry: _Entry) -> None:
        if entry.served:
            self._replaced_at[entry.served] = time.monotonic()

    def _drop_old_weights(self) -> None:
        for adapter, since in list(self._replaced_at.items()):
            if time.monotonic() - since > _SECONDS_AFTER_REPLACEMENT:
                self._replaced_at.pop(adapter, None)
                self._weights.pop(adapter, None)


def _identify(source: str) -> str | None:
    """Return a hash of the adapter's files, or None if its folder has just been renamed away."""
    with suppress(CheckpointError, OSError):
        return identify_adapter(source)
    return None
