"""`LLM` and `AsyncLLM`, which run the engine in the caller's process, with no Ray and no server."""

import asyncio
import gc
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from serve_app.checkpoints.adapters.registry import AdapterRegistry
from serve_app.checkpoints.adapters.unmerged import read_from_folder
from serve_app.checkpoints.sources.commits import begin_start
from serve_app.engine.engine import Engine
from serve_app.engine.thread import EngineThread
from serve_app.errors import SettingsError, UnavailableError
from serve_app.interface.asynchronous import AsyncMethods
from serve_app.interface.blocking import BlockingMethods
from serve_app.loading import build_engine, prepare, read_adapter
from serve_app.model.adapters.weights import AdapterWeights
from serve_app.model.machine.nvidia import use_gpu
from serve_app.model.weights import Part
from serve_app.protocol.calls.plan import Plan
from serve_app.protocol.calls.types import Answer, ModelCall
from serve_app.protocol.messages import Request
from serve_app.protocol.model_info import AdapterInfo
from serve_app.protocol.options import CONSTRAINT_OPTIONS
from serve_app.settings.engine import EngineSettings
from serve_app.settings.resolve import resolve

_SLOW_OPTIONS = (*CONSTRAINT_OPTIONS, "bad_words", "context")
_MOST_INPUTS_ON_THE_LOOP = 8
_LONGEST_INPUT_ON_THE_LOOP = 2048
"""In characters or tokens. A larger call is tokenised on a thread, so that it delays no other."""


class LLM(BlockingMethods):
    """A model loaded in this process. Calls from several threads share one continuous batch.

    `model` is a hub id, a folder or a URL, and `settings` are the model and engine settings.
    """

    _transport: "LocalTransport"

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        self._transport = LocalTransport({"model": model, **settings})

    @property
    def _engine(self) -> Engine:
        return self._transport.engine


class AsyncLLM(AsyncMethods):
    """`LLM` for asyncio. It takes the same arguments, and blocks only while the model loads."""

    _transport: "LocalTransport"

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        self._transport = LocalTransport({"model": model, **settings})


class LocalTransport:
    """Loads a model, and runs calls on its engine's thread."""

    def __init__(self, settings: dict[str, Any]) -> None:
        chosen = EngineSettings.model_validate(settings)
        if chosen.ranks > 1:
            raise SettingsError("tensor_parallel and pipeline_parallel need Ray: use gptj serve")
        begin_start()
        info, parts = prepare(resolve(chosen, gpu=use_gpu(chosen)))
        self._info = info
        self._adapters = adapters = AdapterRegistry(info, partial(read_from_folder, info))
        gpu = torch.cuda.current_device() if info.device == "cuda" else None
        threads = torch.get_num_threads()
        interrupted = threading.Event()

        def fetch(adapter: AdapterInfo) -> AdapterWeights:
            return adapters.weights(adapter) or read_adapter(info, adapter)

        def build() -> Engine:
            # torch keeps these two for each thread, and the caller's are meant.
            torch.set_num_threads(threads)
            if gpu is not None:
                torch.cuda.set_device(gpu)
            return build_engine(info, _until(interrupted, parts), fetch_adapter=fetch)

        self._thread = EngineThread(build, abandon=interrupted.set)
        self._free = weakref.finalize(self, _free, self._thread)

    @property
    def engine(self) -> Engine:
        """The engine. Only its thread keeps a reference, so that `_free` can release it."""
        if not self._free.alive:
            raise UnavailableError("this model has been closed")
        return self._thread.engine

    def run_blocking(self, call: ModelCall) -> Generator[list[Answer], None, None]:
        plan, requests = self._plan(call)
        with self._thread.running(requests) as group:
            yield []
            for output in group.stream_blocking():
                yield plan.read([output])

    async def run(self, call: ModelCall) -> AsyncGenerator[list[Answer], None]:
        if self._is_quick_to_plan(call):
            plan, requests = self._plan(call)
        else:
            plan, requests = await asyncio.to_thread(self._plan, call)
        async with aclosing(self._thread.run(requests)) as batches:
            async for outputs in batches:
                yield plan.read(outputs)

    def close(self) -> None:
        self._free()

    async def aclose(self) -> None:
        await asyncio.to_thread(self._free)

    def _plan(self, call: ModelCall) -> tuple[Plan, list[Request]]:
        processor = self.engine.processor
        name = call.options.get("adapter")
        if isinstance(name, str) and not processor.adapters.is_listed(name):
            processor.adapters.update(name, self._adapters.find(name))
        plan = Plan(processor, call)
        requests = list(plan.requests())
        return plan, [replace(request, group_id=requests[0].id) for request in requests]

    def _is_quick_to_plan(self, call: ModelCall) -> bool:
        """Return whether `_plan` has little to tokenise, and no template, grammar or folder."""
        options = call.options
        return not (
            call.method == "chat"
            or call.total > _MOST_INPUTS_ON_THE_LOOP
            or any(len(given) > _LONGEST_INPUT_ON_THE_LOOP for given in call.inputs)
            or any(options.get(name) for name in _SLOW_OPTIONS)
            or (options.get("adapter") and self._info.settings.adapters_dir)
        )


def _until(interrupted: threading.Event, parts: Iterable[Part]) -> Iterator[Part]:
    """Yield a model's weights, and raise as soon as its loading has been interrupted."""
    for part in parts:
        if interrupted.is_set():
            raise UnavailableError("loading was interrupted")
        yield part
        del part  # The next part must not be read while this one is still held.


def _free(thread: EngineThread) -> None:
    """Free a model's memory now. The engine has reference cycles, hence the collection."""
    if thread.stop():
        del thread.engine
        gc.collect()
        torch.cuda.empty_cache()
