"""One engine step on the device: the forward pass, the sampling, and one wait for the results."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from serve_app.engine.decoding.samples import Samples
from serve_app.engine.packing import PackedStep
from serve_app.engine.request_state import RequestState
from serve_app.engine.sampling.sampler import (
    PendingLogits,
    PendingSamples,
    PendingScores,
    Sampler,
)
from serve_app.engine.scheduling.scheduler import Schedule
from serve_app.engine.scheduling.sequences import Sequence
from serve_app.model.batch import Carried
from serve_app.model.runner import LOGIT_ROWS, ModelRunner, prompt_logit_rows
from serve_app.model.transfer import download, upload, upload_together
from serve_app.protocol.messages import TokenScore


class StepResult(NamedTuple):
    """The results of a step, on the host."""

    samples: Samples
    broken: list[RequestState]
    """The requests whose logits or hidden states were not finite. A request may be listed twice."""


class _PromptSlice(NamedTuple):
    """The pending scores and logits of up to LOGIT_ROWS prompt positions."""

    places: list[tuple[RequestState, int]]
    scores: PendingScores
    logits: PendingLogits | None
    answers: Tensor | None
    """The log-probabilities of the positions' candidate answers, end to end."""


class Step:
    """One step of the model: `launch`, `sample` and `collect`. Only `collect` waits for the device.

    The previous step may be collected between `launch` and `sample`. Penalties and grammar masks
    then see every earlier token, while the device already runs this step's layers.
    """

    def __init__(self, schedule: Schedule, packed: PackedStep, runner: ModelRunner) -> None:
        self.schedule = schedule
        self.packed = packed
        self._runner = runner
        self.late: set[RequestState] = set()
        """The requests whose grammar masks were not ready in time. Their samples are discarded."""
        self._samples: PendingSamples | None = None
        self._prompt_slices: list[_PromptSlice] = []

    @property
    def needs_the_host(self) -> bool:
        """Whether the next step's input depends on this step's postprocessing on the host.

        Only the host can tell how many draft tokens were right, or which beams a stop string ended.
        """
        return bool(self.schedule.drafts or self.packed.sampled.params["beams_may_stop"].any())

    @property
    def speculative(self) -> list[Sequence]:
        """The sequences whose KV must be rolled back after this step.

        They had draft tokens, or a sample that is discarded because its grammar mask was late.
        """
        return [*self.schedule.drafts, *(one for state in self.late for one in state.sequences)]

    def launch(self, before: "Step | None") -> None:
        """Start the forward pass. `before` is the step that is still on the device, if any."""
        carried = _carry(before._samples, self.packed) if before and before._samples else None
        self._hidden = self._runner.run(self.packed.batch, carried)

    def sample(self, sampler: Sampler) -> None:
        """Queue the sampling, scoring, pooling and lens, and the download of their results."""
        packed = self.packed
        sampled = len(packed.sampled)
        scored = len(packed.scored)
        if sampled:
            self._samples = sampler.sample(self._hidden, packed.sampled)
        rows = prompt_logit_rows(self._hidden)
        for start in range(0, scored, rows):
            places = packed.scored[start : start + rows]
            self._score_prompts(self._hidden[sampled + start :][: len(places)], places)
        if packed.pooled:
            self._sums = download(self._pool(self._hidden[sampled + scored :]))
        if packed.probed:
            start = sampled + scored + sum(len(weights) for _, weights in packed.pooled)
            self._finite = download(self._hidden[start:][: len(packed.probed)].isfinite().all(1))
        if packed.taps:
            packed.taps.download(self._hidden[len(packed.batch.output_rows) :], self._runner)
        self._wait = self._runner.fence()
        del self._hidden

    def collect(self) -> StepResult:
        """Wait for the device and return the samples.

        A prompt's scores, pooled sum and hidden states go directly to its `RequestState`.
        """
        self._wait()
        samples = self._samples.read() if self._samples else Samples()
        broken = [self.packed.sampled.sequences[place].state for place in samples.not_finite]
        for prompt_slice in self._prompt_slices:
            broken += _collect_scores(prompt_slice)
        if self.packed.taps:
            broken += self.packed.taps.collect()
        for row, (state, _) in enumerate(self.packed.pooled):
            assert state.pooling
            state.pooling.total += self._sums[row].numpy()
            if not np.isfinite(state.pooling.total).all():
                broken.append(state)
        if self.packed.probed:
            probes = zip(self.packed.probed, self._finite.tolist(), strict=True)
            broken += [state for state, finite in probes if not finite]
        return StepResult(samples, broken)

    def _pool(self, hidden: Tensor) -> Tensor:
        """Return each pooling request's weighted sum of its final hidden states in this step.

        The pooled rows must be the first rows of `hidden`.
        """
        own = [weights for _, weights in self.packed.pooled]
        weights = upload(np.concatenate(own)[:, None], hidden.device)
        owners = upload(np.arange(len(own)).repeat(list(map(len, own))), hidden.device)
        sums = weights.new_zeros((len(own), hidden.shape[1]))
        for start in range(0, len(weights), LOGIT_ROWS):
            rows = slice(start, min(start + LOGIT_ROWS, len(weights)))
            sums.index_add_(
                0, owners[rows], self._runner.final_states(hidden[rows]) * weights[rows]
            )
        return sums

    def _score_prompts(self, hidden: Tensor, places: list[tuple[RequestState, int]]) -> None:
        logits = self._runner.logits(hidden)
        targets = [[state.prompt_scores.target(position)] for state, position in places]
        alternatives = [state.options.logprobs or 0 for state, _ in places]
        wanted = np.array([state.request.return_logits for state, _ in places])
        kept = PendingLogits(logits, wanted) if wanted.any() else None
        # In place, since on a CPU the page faults of a second such tensor cost more than the sums.
        logprobs = torch.log_softmax(logits, 1, out=logits)
        scores = PendingScores(logprobs, upload(targets, logits.device), alternatives)
        cells = [
            row * logits.shape[1] + token
            for row, (state, position) in enumerate(places)
            for token in state.prompt_scores.answers_at(position)
        ]
        answers = None
        if cells:
            answers = download(logprobs.view(-1).index_select(0, upload(cells, logits.device)))
        self._prompt_slices.append(_PromptSlice(places, scores, kept, answers))


def _collect_scores(pending: _PromptSlice) -> list[RequestState]:
    """Give a slice's scores to their requests. Return those with any that is not finite."""
    broken = []
    kept = dict(pending.logits.read()) if pending.logits else {}
    answers = iter([] if pending.answers is None else pending.answers.tolist())
    rows = zip(pending.places, pending.scores.read(), strict=True)
    for row, ((state, position), score) in enumerate(rows):
        own = state.prompt_scores
        own.add(position, score, kept.get(row))
        for token in own.answers_at(position):
            own.answers.append(TokenScore(token, next(answers), score.top))
        if not math.isfinite(score.logprob):
            broken.append(state)
    return broken


def _carry(samples: PendingSamples, packed: PackedStep) -> Carried | None:
    """Select the previous step's sampled tokens and beam parents that are inputs of `packed`.

    They stay on the device. Returns None if `packed` needs none of them.
    """
    batch = packed.batch
    sources = packed.sources
    if sources is None:
        if len(batch.beams) in (0, len(batch.tokens)):
            return Carried(samples.tokens, samples.parent_offsets)
        sources = np.arange(len(batch.tokens))
    (carried,) = (sources >= 0).nonzero()
    if not len(carried):
        return None
    (beams,) = (sources[batch.beams] >= 0).nonzero()
    indices = [batch.starts[carried], sources[carried], beams, sources[batch.beams[beams]]]
    rows, token_places, beam_rows, beam_places = upload_together(indices, samples.tokens.device)
    offsets = None
    if samples.parent_offsets is not None and len(beams):
        offsets = samples.parent_offsets.index_select(0, beam_places)
    return Carried(samples.tokens.index_select(0, token_places), offsets, rows, beam_rows)
