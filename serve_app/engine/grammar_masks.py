"""Computes grammars' token masks on other threads, so that a slow grammar delays only its request.

A mask is usually computed while the device runs the layers of the step that needs it. If the mask
is late, the request's samples from that step are discarded, and from then on the request skips
steps until its next mask is ready. A beam search always gets its masks before it joins a step,
since a step reorders the beams and cannot be undone.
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
"""The longest that a step waits for its grammar masks."""
BUDGET_SECONDS = 2.0
"""The CPU time that a request's masks may take, plus BUDGET_SECONDS_A_MASK for each mask."""
BUDGET_SECONDS_A_MASK = 0.05
_SLOW_MASK_SECONDS = 0.01
_IDLE_SECONDS = 0.005


@dataclass
class _MaskCost:
    """The CPU time that one request's masks have taken so far."""

    seconds: float = 0.0
    masks: int = 0
    is_slow: bool = False
    """Whether the latest mask was slow, which sends the next to the thread for slow masks."""


class _Job:
    """The computation of the masks that one request needs for one step.

    `outputs` maps each mask's key to the generated tokens that the mask follows.
    """

    def __init__(
        self, state: RequestState, outputs: dict[MaskKey, list[int]], cost: _MaskCost
    ) -> None:
        self.cursors = state.cursors
        self.cost = cost
        self.todo = list(outputs.items())[::-1]
        self.masks: Masks = {}
        self.future: Future[None] = Future()
        self.cancelled = False
        self.started = self.ended = time.monotonic()

    def compute_one(self) -> None:
        """Compute one mask. Raise GenerationError if the grammar fails or is too slow."""
        key, output = self.todo.pop()
        cursor = self.cursors[key.branch]
        cost = self.cost
        start = time.thread_time()
        self.masks[key] = cursor.mask_after(output)
        seconds = time.thread_time() - start
        cost.seconds += seconds
        cost.masks += 1
        cost.is_slow = seconds > _SLOW_MASK_SECONDS
        self.ended = time.monotonic()
        if cursor.fault:
            raise GenerationError(f"is too complex to follow: {cursor.fault}")
        if cost.seconds > BUDGET_SECONDS + BUDGET_SECONDS_A_MASK * cost.masks:
            raise GenerationError(
                f"is too costly: {cost.masks} tokens took {cost.seconds:.1f} s "
                f"to check, and the budget is {BUDGET_SECONDS:g} s plus "
                f"{BUDGET_SECONDS_A_MASK * 1000:g} ms a token. Make it less ambiguous"
            )


class GrammarMasks:
    """Computes each constrained request's token masks, and stores them in its `MaskState`.

    Only the engine's thread may call its methods.
    """

    def __init__(self, device: Device) -> None:
        self._patience = PATIENCE_SECONDS[device]
        self._quick_lane = ThreadPoolExecutor(2, "gptj-masks")
        # The slow lane has one thread, so that all slow grammars share one core, a mask at a time.
        self._slow_lane = ThreadPoolExecutor(1, "gptj-slow-masks")
        self._costs: dict[RequestState, _MaskCost] = {}
        self._jobs: dict[RequestState, _Job] = {}
        self._sampled: list[RequestState] = []
        """The constrained requests of the step that has been sampled but not postprocessed."""
        self._waiting: dict[RequestState, None] = {}
        """The requests that skip steps until their job is done."""

    def add(self, state: RequestState) -> None:
        self._costs[state] = _MaskCost()
        if state.beam_search:
            state.masking.masks_first = state.masking.sits_out = True
            self._wait_for_next_masks(state)

    def drop(self, state: RequestState) -> None:
        self._costs.pop(state, None)
        self._waiting.pop(state, None)
        if job := self._jobs.pop(state, None):
            job.cancelled = True

    def before_sampling(self, rows: LogitRows) -> set[RequestState]:
        """Compute the missing masks for the rows to be sampled, waiting up to PATIENCE_SECONDS.

        Returns the requests whose masks were late or failed. Their samples must be discarded.
        """
        if not self._costs:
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
        """Discard the masks that the last step used.

        For requests that need their masks before joining a step (`masks_first`), also start
        computing the next masks.
        """
        for state in self._sampled:
            if state in self._jobs:  # Its mask was late, so the request has no new token.
                self._waiting[state] = None
            elif not state.scheduling.finished:
                state.masking.masks = {}
                if state.masking.sits_out:
                    self._wait_for_next_masks(state)
        self._sampled = []

    def release_ready(self) -> dict[RequestState, str]:
        """Make the requests that were waiting for masks schedulable again, if their masks are done.

        Returns the error message of each request whose masks could not be computed.
        """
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
        """Wait up to 5 ms for a mask, so that an engine with nothing to run does not spin."""
        wait([self._jobs[one].future for one in self._waiting], _IDLE_SECONDS, FIRST_COMPLETED)

    def _wait_for_next_masks(self, state: RequestState) -> None:
        outputs = {
            MaskKey(sequence.index, ()): sequence.tokens[state.prompt_end :]
            for sequence in state.sequences
        }
        self._start(state, outputs)
        self._waiting[state] = None

    def _start(self, state: RequestState, outputs: dict[MaskKey, list[int]]) -> _Job:
        job = self._jobs[state] = _Job(state, outputs, self._costs[state])
        self._enqueue(job)
        return job

    def _enqueue(self, job: _Job) -> None:
        lane = self._slow_lane if job.cost.is_slow else self._quick_lane
        lane.submit(self._work, job)

    def _work(self, job: _Job) -> None:
        """Compute a job's masks. After a slow mask, requeue the job to give others a turn."""
        try:
            while job.todo and not job.cancelled:
                job.compute_one()
                if job.todo and job.cost.is_slow:
                    self._enqueue(job)
                    return
        except Exception as error:
            job.future.set_exception(error)
        else:
            job.future.set_result(None)
