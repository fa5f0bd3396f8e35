"""What the calls of one application share."""

import asyncio
import os
from collections.abc import AsyncGenerator, Container, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import Protocol

from serve_app.api.activity import FleetStatus
from serve_app.api.adapters import AdapterCache
from serve_app.api.errors import LENIENT_HINT, HttpError
from serve_app.api.keys import Keys
from serve_app.api.lanes import Lanes
from serve_app.api.watching import Watchlist
from serve_app.protocol.constraints.forms import Constraint
from serve_app.protocol.input_processor import InputProcessor
from serve_app.protocol.messages import Output, Request
from serve_app.protocol.model_info import AdapterInfo, AdapterStatus, ModelInfo
from serve_app.settings.api import ApiSettings

_MOST_LISTED = 30


class EngineClient(Protocol):
    """Whatever runs the engines: an ingress with its replicas, or one engine's thread."""

    watchlist: Watchlist

    async def look(self, handle: str, abort: bool) -> str | None:
        """As `Watchlist.look`, over every ingress."""

    async def info(self) -> ModelInfo:
        """The served model, once its weights are prepared."""

    async def folder_adapters(self) -> dict[str, AdapterStatus]:
        """What each folder of `adapters_dir` serves. This and the next need there to be one."""

    async def folder_adapter(self, name: str) -> AdapterInfo | None:
        """As it is now, and prepared."""

    async def ready(self) -> bool:
        """Whether a request sent now would be served."""

    async def metrics(self) -> bytes:
        """Of the whole application, in Prometheus's text format."""

    async def status(self) -> FleetStatus:
        """Of the whole application, with no wait for a model that is still loading."""

    def most_prompts(self) -> int:
        """How many may be in flight before calls are refused."""

    def run(self, requests: Sequence[Request]) -> AsyncGenerator[list[Output], None]:
        """The outputs of one HTTP call's requests, as they come, until all have ended.

        The first item, which may be empty, means that every request was accepted. Before it, this
        raises RequestError or OverloadedError; at any time, UnavailableError. Closing or
        cancelling the generator aborts whatever is unfinished.
        """


class Service:
    """The settings, keys, input processor and threads that every call of an ingress uses."""

    def __init__(
        self, engine_client: EngineClient, settings: ApiSettings, reader_timeout: float | None
    ) -> None:
        self.reader_timeout = reader_timeout
        self.engine_client = engine_client
        self.settings = settings
        self.keys = Keys(settings)
        self._processor: InputProcessor | None = None
        self._watch: AdapterCache | None = None
        self._loading = asyncio.Lock()
        self.lanes = Lanes()
        self._grammar_lane = ThreadPoolExecutor(2, "gptj-grammar")

    async def processor(self) -> InputProcessor:
        """Once this has returned, there are `info`, `adapters` and `names` too."""
        if self._processor is None:
            async with self._loading:
                if self._processor is None:
                    info = self.info = await self.engine_client.info()
                    processor = await asyncio.to_thread(
                        InputProcessor, info, waits_for_grammars=False
                    )
                    self.adapters = processor.adapters
                    self.names = ModelNames(info, self.settings, processor.adapters)
                    if info.settings.adapters_dir:
                        self._watch = AdapterCache(
                            processor,
                            self.engine_client.folder_adapter,
                            self.engine_client.folder_adapters,
                        )
                    self._processor = processor
        return self._processor

    async def look_for_adapters(self, names: Iterable[str]) -> None:
        listed = (await self.processor()).info.adapters
        for name in names:
            if self._watch and name not in listed and not self.names.answers_to(name):
                await self._watch.look_for(name)
                if name not in self.adapters:  # The refusal lists what there is.
                    self.names.in_folder = await self._watch.names()

    async def adapter_statuses(self) -> dict[str, AdapterStatus]:
        """The listed adapters, and those of `adapters_dir`, with the starts of their versions."""
        info = (await self.processor()).info
        statuses = {name: AdapterStatus(one.version) for name, one in info.adapters.items()}
        if info.settings.adapters_dir:
            for name, status in (await self.engine_client.folder_adapters()).items():
                if not self.names.answers_to(name):
                    statuses.setdefault(name, status)
        return {
            name: status._replace(version=status.version and status.version[:8])
            for name, status in statuses.items()
        }

    async def check_grammar(self, constraint: Constraint) -> None:
        """In a lane of its own, so that a slow one holds up only other new grammars."""
        check = (await self.processor()).grammars.check
        await asyncio.get_running_loop().run_in_executor(self._grammar_lane, check, constraint)


class ModelNames:
    """The names that the served model answers to."""

    def __init__(
        self, info: ModelInfo, settings: ApiSettings, adapters: Container[str] = ()
    ) -> None:
        self._info = info
        self._settings = settings
        self._adapters = adapters
        self.public = settings.served_names or (info.name,)
        """Replies give the first."""
        self.in_folder: list[str] = []
        """The adapters of `adapters_dir`, as last listed."""

    def adapter(self, name: str | None) -> str | None:
        """The adapter that a request's `model` names, or None for the model itself."""
        if name is not None and name in self._adapters:
            return name
        if name is not None and not (self._settings.lenient or self.answers_to(name)):
            served = list(dict.fromkeys([*self.public, *self._info.adapters, *self.in_folder]))
            listed = ", ".join(map(repr, served[:_MOST_LISTED]))
            if len(served) > _MOST_LISTED:
                listed += " and more (see /v1/models)"
            message = f"model: {name!r:.100} is not served here; {listed} "
            message += "are" if served[1:] else "is"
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
