"""The engine from Python, with no Ray and no server."""

import operator
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from numbers import Number
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from serve_app.checkpoints.adapters.places import AdapterFolder
from serve_app.checkpoints.adapters.unmerged import read_from_folder
from serve_app.checkpoints.identity import identify_adapter
from serve_app.engine.engine import Engine
from serve_app.errors import GenerationError, RequestError, SettingsError
from serve_app.loading import build_engine, prepare
from serve_app.model.machine.nvidia import use_gpu
from serve_app.protocol.intake import Prompt
from serve_app.protocol.messages import Event, Request, TokenScore, Unfinished
from serve_app.protocol.options import Options
from serve_app.protocol.scoring import Score, scoring_requests, total_score
from serve_app.settings.engine import EngineSettings
from serve_app.settings.resolve import resolve

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Output:
    """One choice, or in a stream what a choice gained since its last piece."""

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
    """Calls from several threads, and streams read in turns, share one continuous batch."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        chosen = EngineSettings.model_validate({"model": model, **settings})
        if chosen.ranks > 1:
            raise SettingsError("tensor_parallel and pipeline_parallel need Ray: use gptj serve")
        card, parts = prepare(resolve(chosen, gpu=use_gpu(chosen)))
        self._on_device: Callable[[Callable[[], Any]], Any] = (
            _gpu_thread() if card.device == "cuda" else operator.call
        )
        self._engine: Engine = self._on_device(partial(build_engine, card, parts))
        self._identities: dict[str, str] = {}
        self._lock = threading.Lock()
        self._inboxes: dict[str, deque[Event]] = {}
        self._abandoned: deque[str] = deque()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        prompt_logprobs: bool = False,
        logits: bool = False,
        **options: Any,
    ) -> list[Output]:
        """The `n` choices of the first prompt, then those of the second, and so on."""
        requests = self._requests(prompts, options, False, prompt_logprobs, logits)
        return sorted(self._outputs(requests), key=lambda o: (o.prompt_index, o.index))

    def stream(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        prompt_logprobs: bool = False,
        logits: bool = False,
        **options: Any,
    ) -> Generator[Output, None, None]:
        """Pieces as they are generated. Dropping the iterator ends the generation."""
        return self._outputs(self._requests(prompts, options, True, prompt_logprobs, logits))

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
        """The likelihood of each text after `context`."""
        intake = self._engine.intake
        options = Options(
            adapter=adapter,
            soft_prompt=soft_prompt,
            attention_window=attention_window,
            prefix_lm=prefix_lm,
        )
        self._look_for(adapter)
        windows = [scoring_requests(intake, one, context, options) for one in _each(text, "text")]
        events = self._events([request for own in windows for request in own])
        answers = {event.request_id: event for event in events}
        return [total_score(intake, own, answers) for own in windows]

    def _requests(
        self, prompts: Any, given: dict[str, Any], stream: bool, scored: bool, logits: bool
    ) -> list[Request]:
        options = Options.of(given)
        self._look_for(options.adapter)
        make = self._engine.intake.maker(
            options, stream=stream, score_from=1 if scored else None, return_logits=logits
        )
        requests = list(map(make, _each(prompts, "prompts")))
        for request in requests:
            self._engine.check(request)
        return requests

    def _look_for(self, name: str | None) -> None:
        """Bring the intake up to date with what `adapters_dir` holds under that name."""
        card, known = self._engine.card, self._engine.intake.adapters
        if name is None or name in card.adapters or not card.settings.adapters_dir:
            return
        source = AdapterFolder(card.settings.adapters_dir, card.working_folder).sources().get(name)
        if source is None:
            known.pop(name, None)
        elif (found := identify_adapter(source)) != self._identities.get(name) or name not in known:
            known[name], self._identities[name] = read_from_folder(card, name, source)[0], found

    def _outputs(self, requests: list[Request]) -> Generator[Output, None, None]:
        places = {request.id: place for place, request in enumerate(requests)}
        for event in self._events(requests):
            place = places[event.request_id]
            if event.error_field:
                raise RequestError(event.error_field, f"{event.error} (at index {place})")
            if event.error:
                raise GenerationError(f"prompt {place}: {event.error}")
            yield Output(
                prompt_index=place,
                index=event.index,
                text=event.text,
                token_ids=event.token_ids,
                finish_reason=event.finish_reason,
                logprobs=None if requests[place].options.logprobs is None else event.scores,
                prompt_logprobs=event.prompt_scores,
                score=event.beam_score,
                logits=event.logits,
                prompt_logits=event.prompt_logits,
            )

    def _events(self, requests: list[Request]) -> Generator[Event, None, None]:
        inbox: deque[Event] = deque()
        unfinished = Unfinished(requests)
        try:
            with self._lock:
                for request in requests:
                    self._inboxes[request.id] = inbox
                    self._engine.add(replace(request, call=requests[0].id))
            while unfinished:
                while not inbox:
                    self._on_device(partial(self._step, inbox))
                event = inbox.popleft()
                unfinished.note(event)
                yield event
        finally:
            # The garbage collector may close a stream in the middle of a step: take no lock here.
            self._abandoned.extend(request.id for request in requests)

    def _step(self, inbox: deque[Event]) -> None:
        with self._lock:
            while self._abandoned:
                request_id = self._abandoned.popleft()
                self._engine.abort(request_id)
                self._inboxes.pop(request_id, None)
            for event in () if inbox else self._engine.step():
                self._inboxes[event.request_id].append(event)


def _gpu_thread() -> Callable[[Callable[[], T]], T]:
    """Runs calls on one thread, which so replays the CUDA graphs that it has recorded."""
    device = torch.cuda.current_device()
    thread = ThreadPoolExecutor(1, "gptj-gpu", torch.cuda.set_device, (device,))
    return lambda work: thread.submit(work).result()


def _each(prompts: Any, field: str) -> list[Prompt]:
    """A text or a list of ids is one prompt; a list of either is several."""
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
