"""Computes grammars' token masks on other threads, so that a slow grammar delays only itself.

A mask is usually computed while the device runs the layers of the step that needs it. If it is
late, the request's rows of that step are thrown away, and the request sits steps out until each
mask is ready. So does every beam search, whose step cannot be taken back.
"""

import time
from collections import defaultdict
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from serve_app.engine.request_state import MaskKey, Masks, RequestState
from serve_app.engine.sampling.rows import LogitRows
from serve_app.errors import GenerationError
from serve_app.settings.engine import Device

PATIENCE_SECONDS: dict[Device, float] = {"cpu": 0.02, "cuda": 0.003}
"""The longest that a step waits for masks."""
BUDGET_SECONDS = 2.0
BUDGET_SECONDS_A_MASK = 0.05
"""A request's masks may take the first of these in processor time, plus the second for each."""
_SLOW_MASK_SECONDS = 0.01
_IDLE_SECONDS = 0.005


@dataclass
class _Spending:
    """What a request's masks have cost."""

    seconds: float = 0.0
    masks: int = 0
    is_slow: bool = False
    """Whether the latest was."""


class _Job:
    """The masks that one request needs for one step, each after some generated tokens."""

    def __init__(
        self, state: RequestState, outputs: dict[MaskKey, list[int]], spending: _Spending
    ) -> None:
        self.cursors = state.cursors
        self.spending = spending
        self.todo = list(outputs.items())[::-1]
        self.masks: Masks = {}
        self.future: Future[None] = Future()
        self.cancelled = False
        self.started = self.ended = time.monotonic()

    def compute_one(self) -> None:
        key, output = self.todo.pop()
        cursor = self.cursors[key.branch]
        spending = self.spending
        start = time.thread_time()
        self.masks[key] = cursor.mask_after(output)
        seconds = time.thread_time() - start
        spending.seconds += seconds
        spending.masks += 1
        spending.is_slow = seconds > _SLOW_MASK_SECONDS
        self.ended = time.monotonic()
        if cursor.fault:
            raise GenerationError(f"is too complex to follow: {cursor.fault}")
        if spending.seconds > BUDGET_SECONDS + BUDGET_SECONDS_A_MASK * spending.masks:
            raise GenerationError(
                f"is too costly: {spending.masks} tokens took {spending.seconds:.1f} s "
                f"to check, and the budget is {BUDGET_SECONDS:g} s plus "
                f"{BUDGET_SECONDS_A_MASK * 1000:g} ms a token. Make it less ambiguous"
            )


class GrammarMasks:
    """Keeps each constrained request's `MaskState`. Only the engine's thread calls it."""

    def __init__(self, device: Device) -> None:
        self._patience = PATIENCE_SECONDS[device]
        self._quick_lane = ThreadPoolExecutor(2, "gptj-masks")
        # One thread, so that slow grammars take one core between them, a mask at a time.
        self._slow_lane = ThreadPoolExecutor(1, "gptj-slow-masks")
        self._spending: dict[RequestState, _Spending] = {}
        self._jobs: dict[RequestState, _Job] = {}
        self._sampled: list[RequestState] = []
        """The requests of the step that has been sampled but not collected."""
        self._waiting: dict[RequestState, None] = {}

    def add(self, state: RequestState) -> None:
        self._spending[state] = _Spending()
        if state.beam_search:
            state.masking.masks_first = state.masking.sits_out = True
            self._wait_for_next_masks(state)

    def drop(self, state: RequestState) -> None:
        self._spending.pop(state, None)
        self._waiting.pop(state, None)
        if job := self._jobs.pop(state, None):
            job.cancelled = True

    def before_sampling(self, rows: LogitRows) -> set[RequestState]:
        """Give the rows' requests their masks. Returns those whose masks are late."""
        if not self._spending:
            return set()
        missing: dict[RequestState, dict[MaskKey, list[int]]] = defaultdict(dict)
        sampled: dict[RequestState, None] = {}
        for row in rows.processed():
            if row.state.cursors and not row.sequence.finished:
                sampled[row.state] = None
                if row.mask_key not in row.state.masking.masks:
                    missing[row.state][row.mask_key] = row.output
        jobs = {state: self._start(state, outputs) for state, outputs in missing.items()}
        wait([job.future for job in jobs.values()], self._patience)
        late = set()
        for state, job in jobs.items():
            if job.future.done() and not job.future.exception():
                state.masking.masks |= self._jobs.pop(state).masks
            else:
                late.add(state)
                state.masking.masks_first = True
        for state in sampled:
            state.masking.sits_out = state.masking.masks_first
        self._sampled = list(sampled)
        return late

    def after_step(self) -> None:
        """The sampled step has been collected, so its requests' newest tokens are known."""
        for state in self._sampled:
            if state in self._jobs:  # It was late, so it has no new token.
                self._waiting[state] = None
            elif not state.scheduling.finished:
                state.masking.masks = {}
                if state.masking.sits_out:
                    self._wait_for_next_masks(state)
        self._sampled = []

    def release_ready(self) -> dict[RequestState, str]:
        """Let the requests whose masks have come run again. Returns those that failed, and why."""
        failures = {}
        for state in [one for one in self._waiting if self._jobs[one].future.done()]:
            del self._waiting[state]
            job = self._jobs.pop(state)
            if error := job.future.exception():
                failures[state] = str(error) or repr(error)
                continue
            state.masking.masks |= job.masks
            state.masking.sits_out = False
            if not state.beam_search and job.ended - job.started < self._patience / 2:
                state.masking.masks_first = False
        return failures

    def wait_briefly(self) -> None:
        """For an engine with nothing to run."""
        wait([self._jobs[one].future for one in self._waiting], _IDLE_SECONDS, FIRST_COMPLETED)

    def _wait_for_next_masks(self, state: RequestState) -> None:
        outputs = {
            MaskKey(sequence.index, ()): sequence.tokens[state.prompt_end :]
            for sequence in state.sequences
        }
        self._start(state, outputs)
        self._waiting[state] = None

    def _start(self, state: RequestState, outputs: dict[MaskKey, list[int]]) -> _Job:
        job = self._jobs[state] = _Job(state, outputs, self._spending[state])
        self._enqueue(job)
        return job

    def _enqueue(self, job: _Job) -> None:
        lane = self._slow_lane if job.spending.is_slow else self._quick_lane
        lane.submit(self._work, job)

    def _work(self, job: _Job) -> None:
        try:
            while job.todo and not job.cancelled:
                job.compute_one()
                if job.todo and job.spending.is_slow:
                    self._enqueue(job)
                    return
        except Exception as error:
            job.future.set_exception(error)
        else:
            job.future.set_result(None)
