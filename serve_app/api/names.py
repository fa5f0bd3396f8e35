"""The names that the served model answers to."""

import os
from collections.abc import Container
from pathlib import PurePath

from serve_app.api.errors import LENIENT_HINT, HttpError
from serve_app.protocol.model_info import ModelInfo
from serve_app.settings.api import ApiSettings


class ModelNames:
    def __init__(
        self, info: ModelInfo, settings: ApiSettings, adapters: Container[str] = ()
    ) -> None:
        self._info, self._settings, self._adapters = info, settings, adapters
        self.public = settings.served_names or (info.name,)
        """Replies give the first."""

    def adapter(self, name: str | None) -> str | None:
        """The adapter that a request's `model` names, or None for the model itself."""
        if name is not None and name in self._adapters:
            return name
        if name is not None and not (self._settings.lenient or self.answers_to(name)):
            message = f"model: {name!r:.100} is not served here; {self.public[0]!r} is"
            raise HttpError(404, message + LENIENT_HINT, "model_not_found", "model")
        return None

    def answers_to(self, name: str) -> bool:
        info = self._info
        if name in self.public or self._settings.served_names:
            return name in self.public
        if not info.source_paths:
            return name.casefold() == info.name.casefold()
        # By its spelling alone: a client must not make us look at the disk.
        path = os.path.expanduser("~") + name[1:] if name.startswith("~/") else name  # noqa: PTH111
        whole = os.path.normpath(PurePath(info.working_folder, path))
        return whole in info.source_paths or name == PurePath(info.source_paths[0]).name
