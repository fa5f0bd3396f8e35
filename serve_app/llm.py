"""`LLM`, which runs the engine in the caller's process, with no Ray and no server."""

import gc
import os
import weakref
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from serve_app.checkpoints.adapters.registry import AdapterRegistry
from serve_app.checkpoints.adapters.unmerged import read_from_folder
from serve_app.checkpoints.sources.commits import begin_start
from serve_app.engine.engine import Engine
from serve_app.engine.thread import EngineThread
from serve_app.errors import GenerationError, RequestError, SettingsError, naming_item
from serve_app.loading import build_engine, prepare, read_adapter
from serve_app.model.adapters.weights import AdapterWeights
from serve_app.model.machine.nvidia import use_gpu
from serve_app.protocol.input_processor import Prompt
from serve_app.protocol.messages import Output, Request, TokenScore
from serve_app.protocol.model_info import AdapterInfo
from serve_app.protocol.options import READING_OPTIONS, Options
from serve_app.protocol.pooling import (
    Classification,
    Classifying,
    Embedding,
    EmbeddingOptions,
    Truncation,
)
from serve_app.protocol.scoring import Score, scoring_requests, total_score
from serve_app.settings.engine import EngineSettings
from serve_app.settings.resolve import resolve


@dataclass(frozen=True, kw_only=True)
class Completion:
    """One generated choice. In a stream, it holds only what the choice has gained."""

    prompt_index: int
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    logprobs: list[TokenScore] | None
    prompt_logprobs: list[TokenScore] | None
    score: float | None
    logits: NDArray[np.float32] | None
    prompt_logits: NDArray[np.float32] | None


class LLM:
    """A model loaded in this process. Calls from several threads share one continuous batch.

    `model` is a hub id, a folder or a URL, and `settings` are the model and engine settings. A
    prompt is a string or a list of token ids, and each method takes one prompt or a list of them.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        chosen = EngineSettings.model_validate({"model": model, **settings})
        if chosen.ranks > 1:
            raise SettingsError("tensor_parallel and pipeline_parallel need Ray: use gptj serve")
        begin_start()
        info, parts = prepare(resolve(chosen, gpu=use_gpu(chosen)))
        self._adapters = adapters = AdapterRegistry(info, partial(read_from_folder, info))
        gpu = torch.cuda.current_device() if info.device == "cuda" else None
        threads = torch.get_num_threads()

        def fetch(adapter: AdapterInfo) -> AdapterWeights:
            return adapters.weights(adapter) or read_adapter(info, adapter)

        def build() -> Engine:
            # torch keeps these two for each thread, and the caller's are meant.
            torch.set_num_threads(threads)
            if gpu is not None:
                torch.cuda.set_device(gpu)
            return build_engine(info, parts, fetch_adapter=fetch)

        self._thread = EngineThread(build)
        weakref.finalize(self, _free, self._thread)

    @property
    def _engine(self) -> Engine:
        """The engine. Only its thread keeps a reference, so that `_free` can release it."""
        return self._thread.engine

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        prompt_logprobs: bool = False,
        logits: bool = False,
        **options: Any,
    ) -> list[Completion]:
        """Generate from each prompt, and return the first prompt's `n` choices, then the second's.

        `options` are the request options, such as `max_tokens` and `temperature`. `prompt_logprobs`
        also scores the prompt's tokens, and `logits` returns the raw logits.
        """
        requests = self._requests(
            prompts, options, stream=False, scored=prompt_logprobs, logits=logits
        )
        return sorted(self._completions(requests), key=lambda one: (one.prompt_index, one.index))

    def stream(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        prompt_logprobs: bool = False,
        logits: bool = False,
        **options: Any,
    ) -> Generator[Completion, None, None]:
        """Yield pieces of the choices as they are generated. The arguments are those of `generate`.

        Dropping the iterator ends the generation.
        """
        requests = self._requests(
            prompts, options, stream=True, scored=prompt_logprobs, logits=logits
        )
        return self._completions(requests)

    def score(
        self,
        text: Prompt | Sequence[Prompt],
        context: Prompt = "",
        *,
        adapter: str | None = None,
        soft_prompt: str | int | None = None,
        attention_window: int | None = None,
        prefix_lm: bool | None = None,
    ) -> list[Score]:
        """Return the log-likelihood of each text as a continuation of `context`."""
        processor = self._engine.processor
        options = Options(
            adapter=adapter,
            soft_prompt=soft_prompt,
            attention_window=attention_window,
            prefix_lm=prefix_lm,
        )
        self._refresh_adapter(adapter)
        windows = [
            scoring_requests(processor, one, context, options) for one in _each(text, "text")
        ]
        outputs = self._run([request for own in windows for request in own])
        answers = {output.request_id: output for output in outputs}
        return [total_score(processor, own, answers) for own in windows]

    def embed(
        self, inputs: Prompt | Sequence[Prompt], *, truncate: bool = False, **options: Any
    ) -> NDArray[np.float32]:
        """Return an embedding for each input, as the rows of one array."""
        own = {name: options.pop(name, None) for name in EmbeddingOptions.model_fields}
        asked = EmbeddingOptions.of(own)
        task = Embedding(self._engine.processor, asked, *self._reading(options, truncate))
        vectors = [task.result(output) for output in self._pooled(task, inputs)]
        return np.array(vectors, np.float32).reshape(-1, task.dimensions)

    def classify(
        self, inputs: Prompt | Sequence[Prompt], *, truncate: bool = False, **options: Any
    ) -> list[Classification]:
        """Return each input's label and probabilities, or its score from a reward model."""
        task = Classifying(self._engine.processor, *self._reading(options, truncate))
        return [task.result(output) for output in self._pooled(task, inputs)]

    def _reading(self, given: dict[str, Any], truncate: bool) -> tuple[Options, Truncation]:
        """Check the options of `embed` or `classify`, and split off those for truncation."""
        Options.refuse_unknown(given, (*READING_OPTIONS, *Truncation.model_fields, "priority"))
        cutting = {name: given.pop(name, None) for name in Truncation.model_fields}
        options = Options.of(given)
        self._refresh_adapter(options.adapter)
        return options, Truncation.of(cutting | {"truncate": truncate})

    def _pooled(self, task: Embedding | Classifying, inputs: Any) -> list[Output]:
        requests = []
        prompts = _each(inputs, "inputs")
        for place, prompt in enumerate(prompts):
            with naming_item(place, prompts):
                requests.append(task.request(prompt))
                self._engine.check(requests[-1])
        answers = {output.request_id: output for output in self._run(requests)}
        return [answers[request.id] for request in requests]

    def _requests(
        self, prompts: Any, given: dict[str, Any], *, stream: bool, scored: bool, logits: bool
    ) -> list[Request]:
        options = Options.of(given)
        self._refresh_adapter(options.adapter)
        make = self._engine.processor.maker(
            options, stream=stream, score_from=1 if scored else None, return_logits=logits
        )
        requests = list(map(make, _each(prompts, "prompts")))
        for request in requests:
            self._engine.check(request)
        return requests

    def _refresh_adapter(self, name: str | None) -> None:
        """Update the adapter table with what `adapters_dir` now holds under `name`."""
        table = self._engine.processor.adapters
        if name is not None and not table.is_listed(name):
            table.update(name, self._adapters.find(name))

    def _completions(self, requests: list[Request]) -> Generator[Completion, None, None]:
        places = {request.id: place for place, request in enumerate(requests)}
        for output in self._run(requests):
            place = places[output.request_id]
            if output.error_field:
                raise RequestError(output.error_field, f"{output.error} (at index {place})")
            if output.error:
                raise GenerationError(f"prompt {place}: {output.error}")
            yield Completion(
                prompt_index=place,
                index=output.index,
                text=output.text,
                token_ids=output.token_ids,
                finish_reason=output.finish_reason,
                logprobs=None if requests[place].options.logprobs is None else output.scores,
                prompt_logprobs=output.prompt_scores,
                score=output.beam_score,
                logits=output.logits,
                prompt_logits=output.prompt_logits,
            )

    def _run(self, requests: list[Request]) -> Generator[Output, None, None]:
        requests = [replace(request, group_id=requests[0].id) for request in requests]
        with self._thread.running(requests) as group:
            yield from group.stream_blocking()


def _free(thread: EngineThread) -> None:
    """Free a deleted model's memory now. The engine has reference cycles, hence the collection."""
    if thread.stop():
        del thread.engine
        gc.collect()
        torch.cuda.empty_cache()


def _each(prompts: Any, field: str) -> list[Prompt]:
    """Return `prompts` as a list of prompts. A string or a flat list of ids is a single prompt."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, list | tuple) and not (prompts and isinstance(prompts[0], Number)):
        each = [prompt.tolist() if hasattr(prompt, "tolist") else prompt for prompt in prompts]
    else:
        each = [prompts]
    for prompt in each:
        if not isinstance(prompt, str | list | tuple):
            raise RequestError(field, f"must be text or token ids, not {type(prompt).__name__}")
    return each
