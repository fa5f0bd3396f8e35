"""The engine: add requests, call `step`, get events."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from serve_app.engine.card import ModelCard
from serve_app.engine.drafts import FREE_ROWS, Drafter
from serve_app.engine.generation import Generation
from serve_app.engine.intake import Intake
from serve_app.engine.job import Job, Turn
from serve_app.engine.messages import Event, Request
from serve_app.engine.options import Options
from serve_app.engine.packing import pack
from serve_app.engine.paging import Pager
from serve_app.engine.sampler import Pick, Sampler, copy_rows, score_tokens
from serve_app.engine.scheduler import Scheduler
from serve_app.engine.stats import EngineStats
from serve_app.errors import GenerationError, RequestError
from serve_app.model.config import BLOCK_SIZE
from serve_app.model.executor import LOGIT_ROWS, Executor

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
        self._sampler = Sampler(self.intake.tokenizer.padding_rows)
        self._generations: dict[str, Generation] = {}
        self._totals: Counter[str] = Counter()
        self._batch_size = 0

    @property
    def busy(self) -> bool:
        return bool(self._generations)

    def describe(self) -> str:
        card = self.card
        precision = card.dtype + (" with int8 weights" if card.settings.quantize == "int8" else "")
        return (
            f"{card.name} on {card.device} in {precision}, KV cache of "
            f"{self._pool.capacity * BLOCK_SIZE} tokens, {self.executor.describe()}"
        )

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
        if generation.job.sequences:
            self._generations[request.id] = generation
            self._scheduler.add(generation.job)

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
            picks, broken = self._compute(turns)
        except torch.OutOfMemoryError:
            logger.error("Out of memory in a step of %d requests", len(turns))
        else:
            remaining = iter(picks)
            return [e for turn in turns for e in self._conclude(turn, remaining, broken)]
        # Only here has the traceback let go of the step's tensors.
        torch.cuda.empty_cache()
        return [self._fail(turn.job, OUT_OF_MEMORY) for turn in turns]

    def stats(self) -> EngineStats:
        return EngineStats(
            waiting=len(self._scheduler.waiting),
            running=len(self._scheduler.running),
            outstanding_tokens=sum(g.job.outstanding_tokens for g in self._generations.values()),
            batch_size=self._batch_size if self.busy else 0,
            kv_blocks=self._pool.capacity,
            kv_blocks_used=self._pool.capacity - self._pool.available,
            preemptions=self._scheduler.preemptions,
            **self._totals,
        )

    def _of(self, job: Job) -> Generation:
        return self._generations[job.request.id]

    def _compute(self, turns: list[Turn]) -> tuple[list[Pick], set[Job]]:
        """Run the model: the picks of the complete turns, and the jobs whose prompts gave NaN."""
        packed = pack(turns, self.card)
        hidden = self.executor.run(packed.batch)
        reported = [(job, position) for job, span in packed.reported for position in span]
        to_sample, to_report, to_probe = hidden.split(
            [packed.sampled, len(reported), len(packed.probed)]
        )
        rows = [row for turn in turns if turn.complete for row in self._of(turn.job).rows(turn)]
        picks: list[Pick] = []
        broken: set[Job] = set()
        for part, logits in self._logit_slices(to_sample):
            picks += self._sampler.pick(logits, rows[part])
        for part, logits in self._logit_slices(to_report):
            broken |= self._report(logits, reported[part])
        if packed.probed:
            finite = to_probe.isfinite().all(1).tolist()
            broken |= {job for job, fine in zip(packed.probed, finite, strict=True) if not fine}
        return picks, broken

    def _logit_slices(self, hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, len(hidden), LOGIT_ROWS):
            part = slice(start, start + LOGIT_ROWS)
            yield part, self.executor.logits(hidden[part])

    def _report(self, logits: Tensor, places: list[tuple[Job, int]]) -> set[Job]:
        targets = [self._of(job).next_token(position) for job, position in places]
        counts = [job.request.options.logprobs or 0 for job, _ in places]
        scores = score_tokens(logits, targets, counts)
        kept = copy_rows(logits, [job.request.return_logits for job, _ in places])
        return {
            job
            for (job, position), score, row in zip(places, scores, kept, strict=True)
            if not self._of(job).report(position, score, row)
        }

    def _conclude(self, turn: Turn, remaining: Iterator[Pick], broken: set[Job]) -> list[Event]:
        job, generation, complete = turn.job, self._of(turn.job), turn.complete
        sampled = complete and job.request.options.max_tokens > 0
        drafts = [chunk.draft for chunk in turn.chunks]
        picks = [list(islice(remaining, len(draft) + 1 if sampled else 0)) for draft in drafts]
        if job in broken or not all(pick.finite for own in picks for pick in own):
            return [self._fail(job, NOT_FINITE)]
        if not complete:
            self._scheduler.advance(turn)
            return []
        if generation.first_token_seconds is None:
            generation.first_token_seconds = time.monotonic() - generation.arrival
            self._totals["prompt_tokens"] += len(job.request.prompt)
            self._totals["cached_tokens"] += job.cached_tokens or 0
        growths = generation.decoder.advance(picks, drafts)
        self._scheduler.grow(job, growths)
        self._totals["generated_tokens"] += sum(len(growth.tokens) for growth in growths)
        self._totals["drafted_tokens"] += sum(map(len, drafts))
        self._totals["accepted_tokens"] += sum(len(growth.tokens[1:]) for growth in growths)
        if not job.sequences:
            del self._generations[job.request.id]
        return generation.events()

    def _fail(self, job: Job, error: str) -> Event:
        self.abort(job.request.id)
        return Event(request_id=job.request.id, finish_reason="error", error=error)
