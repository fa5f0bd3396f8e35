"""What the HTTP layer knows of the model, once its weights are prepared."""

import asyncio
import os
from collections.abc import Container, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import PurePath

from serve_app.api.adapters import AdapterRefresher
from serve_app.api.engine_client import EngineClient
from serve_app.api.errors import LENIENT_HINT, HttpError
from serve_app.protocol.input_processor import InputProcessor
from serve_app.protocol.messages import Request
from serve_app.protocol.model_info import AdapterStatus, ModelInfo
from serve_app.settings.api import ApiSettings

_MOST_LISTED = 30


class ServedModel:
    """The model's description, input processor, names and adapters, which all calls share."""

    def __init__(self, info: ModelInfo, settings: ApiSettings, engine_client: EngineClient) -> None:
        """Load the tokenizer, which is too slow to do on the event loop."""
        self.info = info
        self.processor = InputProcessor(info, defer_grammars=True)
        self.adapters = self.processor.adapters
        self.names = ModelNames(info, settings, self.adapters)
        self._engine_client = engine_client
        self._refresher = AdapterRefresher(self.adapters, engine_client)
        self._grammar_threads = ThreadPoolExecutor(2, "gptj-grammar")

    def name_for(self, request: Request) -> str:
        """Return the model name that replies, logs and metrics give for a request."""
        return request.options.adapter or self.names.public[0]

    async def refresh_adapters(self, names: Iterable[str]) -> None:
        """Load, reload or drop each of these adapters, to match its folder in `adapters_dir`."""
        if not self.info.settings.adapters_dir:
            return
        for name in names:
            if not (self.adapters.is_listed(name) or self.names.answers_to(name)):
                await self._refresher.refresh(name)
                if name not in self.adapters:  # The refusal will list the folders that exist.
                    self.names.in_folder = await self._refresher.names()

    async def adapter_statuses(self) -> dict[str, AdapterStatus]:
        """Return the status of every adapter in the `adapters` setting or in `adapters_dir`.

        Each `version`, a hash of the adapter's weights, is cut to eight characters.
        """
        statuses = {name: AdapterStatus(one.version) for name, one in self.info.adapters.items()}
        if self.info.settings.adapters_dir:
            for name, status in (await self._engine_client.folder_adapters()).items():
                if not self.names.answers_to(name):
                    statuses.setdefault(name, status)
        return {
            name: status._replace(version=status.version and status.version[:8])
            for name, status in statuses.items()
        }

    async def with_grammars(self, requests: Sequence[Request]) -> Sequence[Request]:
        """Return one call's requests with their constraint compiled into a grammar.

        A new constraint can take seconds to compile. That is done on threads that do nothing else,
        so it delays only other new constraints.
        """
        constraint = requests[0].pending_constraint  # The requests of a call share their options.
        if constraint is None:
            return requests
        grammars = self.processor.grammars
        grammar = grammars.cached(constraint) or await asyncio.get_running_loop().run_in_executor(
            self._grammar_threads, grammars.compile, constraint
        )
        return [replace(one, grammar=grammar, pending_constraint=None) for one in requests]


class ModelNames:
    """The names that a request's `model` field may give: the model's own, and its adapters'."""

    def __init__(
        self, info: ModelInfo, settings: ApiSettings, adapters: Container[str] = ()
    ) -> None:
        self._info = info
        self._settings = settings
        self._adapters = adapters
        self.public = settings.served_names or (info.name,)
        """The names that /v1/models lists for the base model. Replies use the first."""
        self.in_folder: list[str] = []
        """The adapter names last seen in `adapters_dir`, for the message of a 404."""

    def adapter(self, name: str | None) -> str | None:
        """Return `name` if it is an adapter, or None if it means the base model.

        Any other name raises a 404, or means the base model if the `lenient` setting is on.
        """
        if name is not None and name in self._adapters:
            return name
        if name is not None and not (self._settings.lenient or self.answers_to(name)):
            served = list(dict.fromkeys([*self.public, *self._info.adapters, *self.in_folder]))
            listed = ", ".join(map(repr, served[:_MOST_LISTED]))
            if len(served) > _MOST_LISTED:
                listed += " and more (see /v1/models)"
            message = f"model: {name!r:.100} is not served here; this server has {listed}"
            raise HttpError(404, message + LENIENT_HINT, "model_not_found", "model")
        return None

    def answers_to(self, name: str) -> bool:
        """Return whether `name` means the base model.

        With `served_names`, only those names do. Otherwise a hub id matches in any letter case, and
        a folder matches by its last component or by any spelling of its path.
        """
        info = self._info
        if name in self.public or self._settings.served_names:
            return name in self.public
        if not info.source_paths:
            return name.casefold() == info.name.casefold()
        # Paths are compared as text, so that a client cannot make the server touch the disk.
        path = os.path.expanduser("~") + name[1:] if name.startswith("~/") else name  # noqa: PTH111
        whole = os.path.normpath(PurePath(info.working_folder, path))
        return whole in info.source_paths or name == PurePath(info.source_paths[0]).name
