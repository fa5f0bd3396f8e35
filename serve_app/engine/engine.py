"""The engine: add requests, call `step`, get outputs."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch

from serve_app.engine.decoding.drafts import FREE_ROWS, Drafter
from serve_app.engine.draft_model import DraftModel
from serve_app.engine.grammar_masks import GrammarMasks
from serve_app.engine.outputs import (
    DEAD_END,
    NOT_FINITE,
    NOT_FINITE_WHEN_CHANGED,
    OutputProcessor,
    StreamPacer,
    limiting_option,
)
from serve_app.engine.packing import PackedStep
from serve_app.engine.pending import PendingRequests
from serve_app.engine.request_state import RequestState
from serve_app.engine.sampling.sampler import Sampler
from serve_app.engine.scheduling.adapter_slots import AdapterSlots, Fetch
from serve_app.engine.scheduling.kv_cache import KVCacheManager
from serve_app.engine.scheduling.scheduler import Schedule, Scheduler
from serve_app.engine.step import Step
from serve_app.errors import GenerationError, RequestError
from serve_app.model.config import BLOCK_SIZE
from serve_app.model.runner import ModelRunner
from serve_app.protocol.capacity import Capacity
from serve_app.protocol.input_processor import InputProcessor
from serve_app.protocol.messages import EngineStats, Output, Request
from serve_app.protocol.model_info import ModelInfo
from serve_app.protocol.options import Options

logger = logging.getLogger(__name__)

OUT_OF_MEMORY = "the device ran out of memory; a smaller kv_cache_tokens leaves it more room"


class Engine:
    """Runs requests a step at a time: schedule, run the model and sample, postprocess.

    One thread must make every call except `check`. After an exception from `step`, the engine
    cannot be used again.
    """

    def __init__(
        self,
        info: ModelInfo,
        runner: ModelRunner,
        fetch_adapter: Fetch,
        draft_model: DraftModel | None = None,
    ) -> None:
        settings = info.settings
        self.info = info
        self.runner = runner
        self.processor = InputProcessor(info)
        cache = KVCacheManager(runner.blocks, settings.attention_sinks)
        step_tokens = settings.step_tokens(info.device)
        batch_size = settings.max_batch_size or runner.default_batch_size
        self._pool = cache.pool
        self.capacity = Capacity(cache.pool.capacity, batch_size, step_tokens, cache.sink_blocks)
        self._scheduler = Scheduler(cache, self.capacity)
        free_rows = min(FREE_ROWS[info.device], step_tokens)
        self._drafter = Drafter(
            cache, settings.speculate, free_rows, overlaps=runner.asynchronous, model=draft_model
        )
        self.draft_model = draft_model
        self._sampler = Sampler(runner, self.processor.tokenizer.padding_rows, info.end_tokens)
        self._on_device: Step | None = None
        """The step that has been launched but not yet postprocessed. Only a GPU leaves one."""
        self.step_size = 0.0
        """The latest step's tokens as a share of the token budget. `prefix_lm` can exceed 1."""
        self._requests: dict[str, RequestState] = {}
        self.adapters = AdapterSlots(settings.adapter_slots, fetch_adapter, runner.stage_adapter)
        self._pending = PendingRequests(self.processor, self.adapters)
        self._masks = GrammarMasks(info.device)
        self._totals: Counter[str] = Counter()
        self._output_processor = OutputProcessor(self._totals)
        self._streams = StreamPacer()
        self.stream_rate = math.inf
        """About how many outputs a second all streams get in total. See `StreamPacer`."""
        self._batch_size = 0

    @property
    def busy(self) -> bool:
        """Whether `step` has work left to do."""
        return bool(self._requests or self._on_device or self._pending.requests)

    def is_unfinished(self, request_id: str) -> bool:
        """Whether the request is still in the engine: running, queued or in `PendingRequests`."""
        return request_id in self._requests or request_id in self._pending.requests

    def describe(self) -> str:
        """Return one line on the model and how it is run, for the log at start."""
        return f"{self.info.describe()}, {self.describe_path()}"

    def describe_path(self) -> str:
        """Return the KV cache's size, the batch size and the kernels in use, as text."""
        sizes = (
            f"KV cache of {self._pool.capacity * BLOCK_SIZE} tokens, "
            f"batches of up to {self.capacity.sequences}"
        )
        if self.draft_model:
            sizes += f", drafts by {self.draft_model.name}"
        sampling = ", sampling in one kernel" if self._sampler.in_kernel else ""
        return f"{sizes}, {self.runner.describe()}{sampling}"

    def warm_up(self) -> None:
        """Run one short request, so that the first real request pays for no compilation."""
        options = Options(max_tokens=2, top_p=0.9, logprobs=1, ignore_eos=True, seed=0)
        prompt = [self.info.config.eos_token_id] * 3
        if self.info.config.has_lm_head:
            self.add(self.processor.request(prompt, options))
        else:
            self.add(self.processor.request(prompt, Options(max_tokens=0), pooling="mean"))
        while self.busy:
            for output in self.step():
                if output.error:
                    raise GenerationError(f"the warm-up failed: {output.error}")
        self._totals.clear()

    def check(self, request: Request) -> None:
        """Raise RequestError if the request could not run even alone in this engine."""
        if refusal := self.capacity.refusal(request):
            raise refusal

    def add(self, request: Request) -> None:
        """Queue a request, or raise `RequestError` if it cannot fit or its id is in use.

        A request with a grammar or a LoRA adapter is held back from the scheduler until the grammar
        is compiled and the adapter is loaded.
        """
        self.check(request)
        request = self.capacity.fitted(request)
        if self.is_unfinished(request.id):
            raise RequestError("id", f"{request.id!r} is already running")
        if request.grammar or request.adapter:
            self._pending.add(request)
        else:
            self._begin(RequestState(request, self.processor, []))

    def abort(self, request_id: str) -> None:
        """Drop a request without a further output. An unknown id is ignored."""
        self._pending.drop(request_id)
        if state := self._requests.get(request_id):
            self._finish(state)

    @torch.inference_mode()
    def step(self) -> list[Output]:
        """Run one step, and return the outputs that are ready.

        On a GPU they are the previous step's outputs, and this step is still running on the device.
        """
        outputs = self._begin_pending() if self._pending.requests else []
        for state, error in self._masks.release_ready().items():
            outputs += self._fail([state], error, limiting_option(state.options))
        outputs += self._schedule_and_run()
        return outputs + self._streams.flush(self.stream_rate)

    def stats(self) -> EngineStats:
        return EngineStats(
            waiting=len(self._requests)
            + len(self._pending.requests)
            - len(self._scheduler.running),
            running=len(self._scheduler.running),
            outstanding_tokens=sum(state.outstanding_tokens for state in self._requests.values())
            + sum(request.expected_load for request in self._pending.requests.values()),
            batch_size=self._batch_size if self.busy else 0,
            kv_blocks=self._pool.capacity,
            kv_blocks_used=self._pool.capacity - self._pool.available,
            preemptions=self._scheduler.preemptions,
            **self._totals,
        )

    def _begin(self, state: RequestState) -> None:
        """Hand a request to the scheduler."""
        self._requests[state.request.id] = state
        self._scheduler.add(state)
        if not state.sequences:  # The request was resumed after its last choice had ended.
            self._finish(state)
        elif state.cursors:
            self._masks.add(state)

    def _finish(self, state: RequestState) -> None:
        """Remove a request from the scheduler, and free its KV blocks, masks and adapter slot.

        This is the same whether the request has completed, failed or been aborted.
        """
        del self._requests[state.request.id]
        self._streams.take(state)
        self._scheduler.remove(state)
        self._masks.drop(state)
        if adapter := state.request.adapter:
            self.adapters.release(adapter)

    def _fail(
        self, requests: list[RequestState], error: str, field: str | None = None
    ) -> list[Output]:
        """End requests with an error, and return their last outputs.

        `field` names the request's option that caused the error. None means that the server is at
        fault.
        """
        outputs = []
        for state in requests:
            if not state.scheduling.finished:
                name = state.request.id
                outputs += self._streams.take(state)
                outputs.append(
                    Output(request_id=name, finish_reason="error", error=error, error_field=field)
                )
                self._finish(state)
        return outputs

    def _begin_pending(self) -> list[Output]:
        """Give the scheduler the held requests whose grammar and adapter are now ready.

        Returns an error output for each request whose grammar or adapter failed to load.
        """
        failures = []
        for outcome in self._pending.take_ready():
            if isinstance(outcome, Output):
                failures.append(outcome)
            else:
                self._begin(outcome)
        if not self._requests:
            self._pending.wait_briefly()
        return failures

    def _schedule_and_run(self) -> list[Output]:
        """Schedule a step, run the model, sample, and postprocess.

        On a GPU the steps overlap: this step's layers are launched, the previous step is
        postprocessed while they run, and only then is this step's sampling queued.
        """
        before = self._on_device
        self._on_device = None
        if before and self._must_wait_for(before):
            return self._postprocess(before)
        schedule = self._scheduler.schedule(before.schedule if before else None)
        if not schedule.tokens:
            if before:
                return self._postprocess(before)
            self._masks.wait_briefly()
            return []
        step = self._prepare(schedule, before)
        ran = _ran_within_memory(partial(step.launch, before))
        self._scheduler.launched(schedule)
        # A launch that failed may not have copied the blocks that its sequences now point to.
        outputs = self._postprocess(before, publish=ran) if before else []
        if ran:
            step.late = self._masks.before_sampling(step.packed.sampled)
            ran = _ran_within_memory(partial(step.sample, self._sampler))
        if not ran:
            logger.error("Out of memory in a step of %d requests", len(schedule.requests))
            del step
            torch.cuda.empty_cache()
            return outputs + self._fail(schedule.requests, OUT_OF_MEMORY)
        if self.runner.asynchronous:
            self._on_device = step
            return outputs
        return self._postprocess(step)

    def _must_wait_for(self, step: Step) -> bool:
        """Whether the running step must be postprocessed before the next can be scheduled."""
        return (
            self._scheduler.deferred_preemption
            or step.needs_the_host
            or self._drafter.waits_for(step.packed.sampled.sequences)
        )

    def _postprocess(self, step: Step, *, publish: bool = True) -> list[Output]:
        """Wait for a step, append its tokens, update the KV cache, and remove ended requests."""
        samples, broken = step.collect()
        changed = [state for state in broken if state.changes]
        outputs = self._fail(changed, NOT_FINITE_WHEN_CHANGED, "interventions")
        outputs += self._fail(broken, NOT_FINITE)
        cache = self._scheduler.cache
        for sequence, end in step.packed.filled_blocks():
            if publish and not sequence.finished and sequence.state not in step.late:
                cache.confirm(sequence, end)

        advanced, dead_ends = self._output_processor.process(step, samples)
        for state in dead_ends:
            outputs += self._fail([state], DEAD_END, limiting_option(state.options))
        for sequence in step.speculative:
            if sequence.table:
                cache.rewind(sequence)

        outputs += self._streams.add(advanced)
        for sequence in advanced:
            if sequence.finished and not (state := sequence.state).scheduling.finished:
                self._scheduler.remove_sequence(sequence)
                if not state.sequences:
                    outputs += [] if state.request.stream else state.final_outputs()
                    self._finish(state)
        self._masks.after_step()
        return outputs

    def _prepare(self, schedule: Schedule, before: Step | None) -> Step:
        """Add draft tokens to a schedule, and pack it into a step that is ready to launch."""
        for prefill in schedule.prefills:
            prefill.state.timing.note_scheduled()
        self._drafter.add_drafts(schedule)
        table = self._scheduler.cache.table
        packed = PackedStep(schedule, table, self.info, before.packed if before else None)
        self._batch_size = len(packed.batch.lengths)
        self.step_size = len(packed.batch.tokens) / self.capacity.step_tokens
        self._totals["steps"] += 1
        return Step(schedule, packed, self.runner)


def _ran_within_memory(work: Callable[[], None]) -> bool:
    """Run `work`, and return False if the device ran out of memory.

    The caller frees memory after this returns, since until then the exception's traceback keeps the
    step's tensors alive.
    """
    try:
        work()
    except torch.OutOfMemoryError:
        return False
    return True
