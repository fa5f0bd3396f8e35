"""The engine: add requests, call `step`, get events."""

import logging
import time
from collections import Counter

import torch

from serve_app.engine.decoding.drafts import FREE_ROWS, Drafter
from serve_app.engine.decoding.picks import Pick
from serve_app.engine.generation import Generation
from serve_app.engine.sampling.sampler import Sampler
from serve_app.engine.scheduling.paging import Pager
from serve_app.engine.scheduling.scheduler import Scheduler
from serve_app.engine.scheduling.turns import Turn
from serve_app.engine.step import Step
from serve_app.errors import GenerationError, RequestError
from serve_app.model.config import BLOCK_SIZE
from serve_app.model.executor import Executor
from serve_app.protocol.card import ModelCard
from serve_app.protocol.intake import Intake
from serve_app.protocol.messages import EngineStats, Event, Request
from serve_app.protocol.options import Options

logger = logging.getLogger(__name__)

NOT_FINITE = "the model's logits are not finite for this prompt; a wider dtype may help"
OUT_OF_MEMORY = "the device ran out of memory; a smaller kv_cache_tokens leaves it more room"


class Engine:
    """One thread calls everything except `check`. An exception from `step` is fatal."""

    def __init__(self, card: ModelCard, executor: Executor) -> None:
        settings = card.settings
        self.card = card
        self.executor = executor
        self.intake = Intake(card)
        pager = Pager(executor.blocks, settings.attention_sinks)
        step_tokens = settings.step_tokens(card.device)
        self._pool = pager.pool
        self._scheduler = Scheduler(pager, step_tokens, settings.max_batch_size)
        self._drafter = Drafter(pager, settings.speculate, min(FREE_ROWS[card.device], step_tokens))
        self._sampler = Sampler(self.intake.tokenizer.padding_rows, card.config.eos_token_id)
        self._generations: dict[str, Generation] = {}
        self._totals: Counter[str] = Counter()
        self._batch_size = 0

    @property
    def busy(self) -> bool:
        return bool(self._generations)

    def describe(self) -> str:
        cache = f"KV cache of {self._pool.capacity * BLOCK_SIZE} tokens"
        return f"{self.card.describe()}, {cache}, {self.executor.describe()}"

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
        options, seats = request.options, self.card.settings.max_batch_size
        widest = "num_beams" if options.num_beams > 1 else "best_of" if options.ranked else "n"
        if options.branches > seats:
            raise RequestError(widest, f"is {options.branches}, but max_batch_size is {seats}")
        prompt = self.card.soft_length(options) + len(request.prompt)
        # The last token generated is never read.
        length = prompt + max(options.max_tokens - 1, 0)
        window = options.attention_window or 0
        needed = self._scheduler.blocks_needed(prompt, length, options.branches, window)
        if needed > self._pool.capacity:
            too_long = (
                self._scheduler.blocks_needed(prompt, prompt, 1, window) > self._pool.capacity
            )
            raise RequestError(
                "prompt" if too_long else "max_tokens",
                f"{prompt} prompt tokens and {options.branches} x {options.max_tokens} new tokens "
                f"need a KV cache of {needed * BLOCK_SIZE} tokens, "
                f"but it holds {self._pool.capacity * BLOCK_SIZE}",
            )

    def add(self, request: Request) -> None:
        self.check(request)
        if request.id in self._generations:
            raise RequestError("id", f"{request.id!r} is already running")
        generation = Generation(request, self.intake)
        if generation.sequences:
            self._generations[request.id] = generation
            self._scheduler.add(generation)

    def abort(self, request_id: str) -> None:
        self._generations.pop(request_id, None)
        self._scheduler.remove(request_id)

    @torch.inference_mode()
    def step(self) -> list[Event]:
        turns = self._scheduler.schedule()
        self._batch_size = sum(len(turn.chunks) for turn in turns)
        if not turns:
            return []
        self._drafter.add_drafts(turns)
        self._totals["steps"] += 1
        try:
            picks = Step(turns, self.card).run(self.executor, self._sampler)
        except torch.OutOfMemoryError:
            logger.error("Out of memory in a step of %d requests", len(turns))
        else:
            return [e for own in zip(turns, picks, strict=True) for e in self._conclude(*own)]
        # Only here has the traceback let go of the step's tensors.
        torch.cuda.empty_cache()
        return [self._fail(turn.generation, OUT_OF_MEMORY) for turn in turns]

    def stats(self) -> EngineStats:
        return EngineStats(
            waiting=len(self._scheduler.waiting),
            running=len(self._scheduler.running),
            outstanding_tokens=sum(g.outstanding_tokens for g in self._generations.values()),
            batch_size=self._batch_size if self.busy else 0,
            kv_blocks=self._pool.capacity,
            kv_blocks_used=self._pool.capacity - self._pool.available,
            preemptions=self._scheduler.preemptions,
            **self._totals,
        )

    def _conclude(self, turn: Turn, picks: list[list[Pick]] | None) -> list[Event]:
        generation, drafts = turn.generation, [chunk.draft for chunk in turn.chunks]
        if picks is None:
            return [self._fail(generation, NOT_FINITE)]
        if not turn.complete:
            self._scheduler.advance(turn)
            return []
        if generation.first_token_seconds is None:
            generation.first_token_seconds = time.monotonic() - generation.arrival
            self._totals["prompt_tokens"] += len(generation.request.prompt)
            self._totals["cached_tokens"] += generation.cached_tokens or 0
        growths = generation.decoder.advance(picks, drafts)
        self._scheduler.grow(generation, growths)
        self._totals["generated_tokens"] += sum(len(growth.tokens) for growth in growths)
        self._totals["drafted_tokens"] += sum(map(len, drafts))
        self._totals["accepted_tokens"] += sum(len(growth.tokens[1:]) for growth in growths)
        if not generation.sequences:
            del self._generations[generation.request.id]
        return generation.events()

    def _fail(self, generation: Generation, error: str) -> Event:
        self.abort(generation.request.id)
        return Event(request_id=generation.request.id, finish_reason="error", error=error)
