"""The engine: add requests, call `step`, get events."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import compress

import torch

from serve_app.engine.decoding.drafts import FREE_ROWS, Drafter
from serve_app.engine.decoding.picks import DeadEndError, Pick
from serve_app.engine.generation import Generation
from serve_app.engine.lobby import Lobby
from serve_app.engine.sampling.sampler import Sampler
from serve_app.engine.scheduling.adapters import AdapterPool, Fetch
from serve_app.engine.scheduling.paging import Pager
from serve_app.engine.scheduling.scheduler import Scheduler
from serve_app.engine.scheduling.turns import Turn
from serve_app.engine.step import Step
from serve_app.errors import GenerationError, RequestError
from serve_app.model.config import BLOCK_SIZE
from serve_app.model.executor import Executor
from serve_app.protocol.capacity import Capacity
from serve_app.protocol.card import ModelCard
from serve_app.protocol.intake import Intake
from serve_app.protocol.messages import EngineStats, Event, Request
from serve_app.protocol.options import Options

logger = logging.getLogger(__name__)

NOT_FINITE = "the model's logits are not finite for this prompt; a wider dtype may help"
OUT_OF_MEMORY = "the device ran out of memory; a smaller kv_cache_tokens leaves it more room"
DEAD_END = "the request's grammar, allowed tokens and bans leave no token that may come next"


class Engine:
    """One thread calls everything except `check`. An exception from `step` is fatal."""

    def __init__(self, card: ModelCard, executor: Executor, fetch_adapter: Fetch) -> None:
        settings = card.settings
        self.card = card
        self.executor = executor
        self.intake = Intake(card)
        pager = Pager(executor.blocks, settings.attention_sinks)
        step_tokens = settings.step_tokens(card.device)
        self._pool = pager.pool
        self.capacity = Capacity(
            pager.pool.capacity, settings.max_batch_size, step_tokens, pager.sink_blocks
        )
        self._scheduler = Scheduler(pager, self.capacity)
        free_rows = min(FREE_ROWS[card.device], step_tokens)
        self._drafter = Drafter(pager, settings.speculate, free_rows, executor.asynchronous)
        self._sampler = Sampler(executor, self.intake.tokenizer.padding_rows, card.end_tokens)
        self._on_device: Step | None = None
        self.step_size = 0.0
        """The tokens of the latest step, as a share of the budget, which `prefix_lm` may exceed."""
        self._generations: dict[str, Generation] = {}
        self.adapters = AdapterPool(settings.adapter_slots, fetch_adapter, executor.load_adapter)
        self._lobby = Lobby(self.intake, self.adapters)
        self._totals: Counter[str] = Counter()
        self._batch_size = 0

    @property
    def busy(self) -> bool:
        return bool(self._generations or self._on_device or self._lobby.requests)

    def describe(self) -> str:
        cache = f"KV cache of {self._pool.capacity * BLOCK_SIZE} tokens"
        paths = self.executor.describe() + ", sampling in one kernel" * self._sampler.in_kernel
        return f"{self.card.describe()}, {cache}, {paths}"

    def warm_up(self) -> None:
        """Generate once, so that the first request pays for no compilation or first use."""
        options = Options(max_tokens=2, top_p=0.9, logprobs=1, ignore_eos=True, seed=0)
        self.add(self.intake.request([self.card.config.eos_token_id] * 3, options))
        while self.busy:
            for event in self.step():
                if event.error:
                    raise GenerationError(f"the warm-up failed: {event.error}")
        self._totals.clear()

    def check(self, request: Request) -> None:
        """Refuse a request that could not run even with the engine to itself."""
        if refusal := self.capacity.refusal(request):
            raise refusal

    def add(self, request: Request) -> None:
        self.check(request)
        if request.id in self._generations or request.id in self._lobby.requests:
            raise RequestError("id", f"{request.id!r} is already running")
        if request.grammar or request.adapter:
            self._lobby.add(request)
        else:
            self._begin(Generation(request, self.intake, []))

    def abort(self, request_id: str) -> None:
        self._lobby.drop(request_id)
        if generation := self._generations.get(request_id):
            self._scheduler.remove(generation)
            self._forget(generation)

    @torch.inference_mode()
    def step(self) -> list[Event]:
        """The events of one step. On a GPU, the next is under way by the time that they come."""
        return self._empty_lobby() + self._step() if self._lobby.requests else self._step()

    def stats(self) -> EngineStats:
        return EngineStats(
            waiting=len(self._generations)
            + len(self._lobby.requests)
            - len(self._scheduler.running),
            running=len(self._scheduler.running),
            outstanding_tokens=sum(g.outstanding_tokens for g in self._generations.values())
            + sum(request.most_tokens for request in self._lobby.requests.values()),
            batch_size=self._batch_size if self.busy else 0,
            kv_blocks=self._pool.capacity,
            kv_blocks_used=self._pool.capacity - self._pool.available,
            preemptions=self._scheduler.preemptions,
            **self._totals,
        )

    def _begin(self, generation: Generation) -> None:
        self._generations[generation.request.id] = generation
        if generation.sequences:
            self._scheduler.add(generation)
        else:
            self._forget(generation)

    def _forget(self, generation: Generation) -> None:
        del self._generations[generation.request.id]
        if adapter := generation.request.adapter:
            self.adapters.release(adapter)

    def _empty_lobby(self) -> list[Event]:
        failures = []
        for outcome in self._lobby.leaving():
            if isinstance(outcome, Event):
                failures.append(outcome)
            else:
                self._begin(outcome)
        if not self._generations:
            self._lobby.wait_briefly()
        return failures

    def _step(self) -> list[Event]:
        earlier, self._on_device = self._on_device, None
        if earlier and (self._scheduler.cramped or not earlier.predictable):
            return self._collect(earlier)
        turns = self._scheduler.schedule(earlier.turns if earlier else [])
        if not turns:
            return self._collect(earlier)
        for turn in turns:
            if turn.generation.queue_seconds is None:
                turn.generation.queue_seconds = time.monotonic() - turn.generation.arrival
        self._drafter.add_drafts(turns)
        step = Step(turns, self.card)
        self._batch_size = sum(len(turn.chunks) for turn in turns)
        self.step_size = step.tokens / self.capacity.step_tokens
        self._totals["steps"] += 1
        fitted = _fits(partial(step.launch, self.executor, earlier))
        self._scheduler.launched(turns)
        events = self._collect(earlier)
        if not (fitted and _fits(partial(step.sample, self.executor, self._sampler))):
            logger.error("Out of memory in a step of %d requests", len(turns))
            del step
            torch.cuda.empty_cache()
            going = [turn.generation for turn in turns if not turn.generation.over]
            return events + [self._fail(generation, OUT_OF_MEMORY) for generation in going]
        if self.executor.asynchronous:
            self._on_device = step
            return events
        return self._collect(step)

    def _collect(self, step: Step | None) -> list[Event]:
        results = step.collect() if step else ()
        return [event for turn, picks in results for event in self._conclude(turn, picks)]

    def _conclude(self, turn: Turn, picks: list[list[Pick]] | None) -> list[Event]:
        generation, totals = turn.generation, self._totals
        if generation.over:
            return []
        if picks is None:
            return [self._fail(generation, NOT_FINITE)]
        if not turn.complete:
            self._scheduler.advance(turn)
            return []
        if generation.first_token_seconds is None:
            generation.first_token_seconds = time.monotonic() - generation.arrival
            totals["prompt_tokens"] += len(generation.request.prompt)
            totals["cached_tokens"] += generation.cached_tokens
        drafts = [chunk.draft for chunk in turn.chunks]
        # Some may have ended in the step that this one overlapped.
        if len(drafts) > len(generation.sequences):
            going = [chunk.sequence in generation.sequences for chunk in turn.chunks]
            picks, drafts = list(compress(picks, going)), list(compress(drafts, going))
        try:
            growths, drafted = generation.decoder.advance(picks, drafts), any(drafts)
        except DeadEndError:
            faults = (f"the grammar failed: {c.fault}" for c in generation.cursors if c.fault)
            return [self._fail(generation, next(faults, DEAD_END))]
        self._scheduler.grow(generation, growths, drafted)
        for growth in growths:
            totals["generated_tokens"] += len(growth.tokens)
        if drafted:
            totals["drafted_tokens"] += sum(map(len, drafts))
            totals["accepted_tokens"] += sum(len(growth.tokens[1:]) for growth in growths)
        if generation.over:
            self._forget(generation)
        elif not generation.request.stream:
            return []
        return generation.events()

    def _fail(self, generation: Generation, error: str) -> Event:
        self.abort(generation.request.id)
        return Event(request_id=generation.request.id, finish_reason="error", error=error)


def _fits(work: Callable[[], None]) -> bool:
    """Only once this has returned does the traceback let go of the step's tensors."""
    try:
        work()
    except torch.OutOfMemoryError:
        return False
    return True
