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

from serve_app.checkpoints.adapters.arrays import Edits, HeldAdapter, from_arrays
from serve_app.checkpoints.adapters.registry import AdapterRegistry
from serve_app.checkpoints.adapters.unmerged import read_from_folder
from serve_app.checkpoints.in_memory import name_of, open_in_memory
from serve_app.checkpoints.sources.commits import begin_start
from serve_app.engine.engine import Engine
from serve_app.engine.thread import EngineThread
from serve_app.errors import RequestError, SettingsError, UnavailableError
from serve_app.interface.asynchronous import AsyncMethods
from serve_app.interface.blocking import BlockingMethods
from serve_app.loading import build_engine, prepare, prepare_checkpoint, read_adapter
from serve_app.model.adapters.weights import AdapterWeights
from serve_app.model.machine.nvidia import use_gpu
from serve_app.model.weights import Part
from serve_app.protocol.calls.plan import Plan
from serve_app.protocol.calls.types import Answer, ModelCall
from serve_app.protocol.messages import Request
from serve_app.protocol.model_info import AdapterInfo, ModelInfo
from serve_app.protocol.options import CONSTRAINT_OPTIONS
from serve_app.settings.engine import EngineSettings
from serve_app.settings.resolve import resolve

_SLOW_OPTIONS = (*CONSTRAINT_OPTIONS, "bad_words", "context", "interventions")
_MOST_INPUTS_ON_THE_LOOP = 8
_LONGEST_INPUT_ON_THE_LOOP = 2048
"""In characters or tokens. A larger call is tokenised on a thread, so that it delays no other."""
_RANK_ON_A_CPU = 1024
"""The default of `max_adapter_rank` on a CPU, where no memory is reserved for adapters."""

Model = str | os.PathLike[str] | torch.nn.Module | None


class _WithSpareSlots(EngineSettings):
    """The settings of an engine that keeps slots for adapters which are added as arrays."""

    @property
    def adapter_slots(self) -> int:
        return self.max_loaded_adapters


class _Local:
    """What `LLM` and `AsyncLLM` have beyond a client's methods."""

    _transport: "LocalTransport"

    def __init__(self, model: Model = None, **settings: Any) -> None:
        self._transport = LocalTransport({"model": model, **settings})

    def add_adapter(self, name: str, edits: Edits) -> None:
        """Add or replace a low-rank adapter, which calls then choose with `adapter=name`.

        `edits` maps the original model's module names, with or without `.weight`, to pairs of
        arrays (keys, values), as ROME and MEMIT return them. The keys are [inputs, rank] and the
        values [outputs, rank], or both are vectors. The module's weight gains `values @ keys.T`.
        """
        self._transport.add_adapter(name, edits)

    def remove_adapter(self, name: str) -> None:
        """Remove an adapter that `add_adapter` added. Requests that have begun still finish."""
        self._transport.remove_adapter(name)


class LLM(_Local, BlockingMethods):
    """A model loaded in this process. Calls from several threads share one continuous batch.

    `model` is a hub id, a folder or a URL, and `settings` are the model and engine settings. It can
    also be a transformers model, whose weights are copied; `tokenizer` must then be given, and may
    be a tokenizer object.
    """

    _transport: "LocalTransport"

    @property
    def _engine(self) -> Engine:
        return self._transport.engine


class AsyncLLM(_Local, AsyncMethods):
    """`LLM` for asyncio. It blocks only while the model loads, and while an adapter is added."""

    _transport: "LocalTransport"


class LocalTransport:
    """Loads a model, and runs calls on its engine's thread."""

    def __init__(self, settings: dict[str, Any]) -> None:
        info, parts = _prepare(settings)
        self._info = info
        self._adapters = adapters = AdapterRegistry(info, partial(read_from_folder, info))
        self._added: set[str] = set()
        """The names of the adapters that were added as arrays."""
        self._naming = threading.Lock()
        gpu = torch.cuda.current_device() if info.device == "cuda" else None
        threads = torch.get_num_threads()
        interrupted = threading.Event()

        def fetch(adapter: AdapterInfo) -> AdapterWeights:
            if isinstance(adapter, HeldAdapter):
                return adapter.weights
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

    def add_adapter(self, name: str, edits: Edits) -> None:
        table = self.engine.processor.adapters
        if not isinstance(self._info.settings, _WithSpareSlots):
            raise SettingsError(
                "a GPU reserves room for adapters when the model loads. Open the model with "
                "max_adapter_rank=N, where N is the largest rank that you will add"
            )
        adapter = from_arrays(self._info, name, edits)
        if table.is_listed(name):
            raise RequestError("name", f"the setting adapters lists {name}; choose another name")
        with self._naming:
            self._added.add(name)
            table.update(name, adapter)

    def remove_adapter(self, name: str) -> None:
        with self._naming:
            if name not in self._added:
                raise RequestError("name", f"add_adapter has added no adapter {name!r:.60}")
            self._added.remove(name)
            self.engine.processor.adapters.update(name, None)

    def close(self) -> None:
        self._free()

    async def aclose(self) -> None:
        await asyncio.to_thread(self._free)

    def _plan(self, call: ModelCall) -> tuple[Plan, list[Request]]:
        processor = self.engine.processor
        name = call.options.get("adapter")
        if isinstance(name, str) and not processor.adapters.is_listed(name):
            found = None if name in self._added else self._adapters.find(name)
            with self._naming:
                if name not in self._added:
                    processor.adapters.update(name, found)
        plan = Plan(processor, call)
        requests = list(plan.requests())
        return plan, [replace(request, group_id=requests[0].id) for request in requests]

    def _is_quick_to_plan(self, call: ModelCall) -> bool:
        """True if `_plan` has little to tokenise, and no template, grammar, vector or folder."""
        options = call.options
        return not (
            call.method == "chat"
            or call.own
            or call.total > _MOST_INPUTS_ON_THE_LOOP
            or any(len(given) > _LONGEST_INPUT_ON_THE_LOOP for given in call.inputs)
            or any(options.get(name) for name in _SLOW_OPTIONS)
            or (options.get("adapter") and self._info.settings.adapters_dir)
        )


def _prepare(given: dict[str, Any]) -> tuple[ModelInfo, Iterator[Part]]:
    """Do as `loading.prepare` does, for `LLM`'s arguments, which may hold a model in memory."""
    model, tokenizer = given.get("model"), given.get("tokenizer")
    if not isinstance(model, torch.nn.Module):
        return prepare(_settings(given))
    source = tokenizer if isinstance(tokenizer, str | os.PathLike) else None
    settings = _settings(given | {"model": name_of(model), "tokenizer": source})
    with open_in_memory(model, None if source else tokenizer, settings) as checkpoint:
        return prepare_checkpoint(checkpoint, settings)


def _settings(given: dict[str, Any]) -> EngineSettings:
    """Check and resolve the settings, and make room for adapters from arrays where that is free."""
    chosen = EngineSettings.model_validate(given)
    if chosen.ranks > 1:
        raise SettingsError("tensor_parallel and pipeline_parallel need Ray: use gptj serve")
    begin_start()
    chosen = resolve(chosen, gpu=use_gpu(chosen))
    rank = chosen.max_adapter_rank or (_RANK_ON_A_CPU if chosen.device == "cpu" else None)
    if rank is None:
        return chosen
    return _WithSpareSlots(**chosen.model_dump(exclude_unset=True)).but(max_adapter_rank=rank)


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
