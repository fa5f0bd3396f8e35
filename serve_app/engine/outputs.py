"""Appends a step's sampled tokens to their sequences, and makes the outputs that callers get.

Nothing here frees or removes a request. It reports which sequences have ended, and `Engine` acts.
"""

import time
from collections import Counter
from typing import NamedTuple

from serve_app.engine.decoding.choices import Choice
from serve_app.engine.decoding.samples import NO_TOKEN, BeamCandidates, DeadEndError, Samples
from serve_app.engine.request_state import RequestState
from serve_app.engine.sampling.rows import LogitRows
from serve_app.engine.scheduling.scheduler import Prefill
from serve_app.engine.scheduling.sequences import Sequence
from serve_app.engine.step import Step
from serve_app.protocol.messages import Output
from serve_app.protocol.options import CONSTRAINT_OPTIONS, Options

NOT_FINITE = "the model's logits are not finite for this prompt; a wider dtype may help"
NOT_FINITE_WHEN_CHANGED = (
    "the hidden states are not finite after these changes; try a smaller scale"
)
DEAD_END = "the request's grammar, allowed tokens and bans leave no token that may come next"
_LONGEST_HOLD_SECONDS = 1.0


class StepOutcome(NamedTuple):
    """What a step's samples did to its sequences."""

    advanced: list[Sequence]
    """The sequences that gained a token or finished. Beams are listed when their search ends."""
    dead_ends: list[RequestState]
    """The requests for which every token was ruled out. A request may be listed twice."""


class OutputProcessor:
    """Applies a step's samples to its sequences, and counts the tokens in `totals`.

    A step is launched before the previous one is postprocessed, so it may hold rows of sequences
    that have since finished. Those rows are skipped.
    """

    def __init__(self, totals: Counter[str]) -> None:
        self._totals = totals

    def process(self, step: Step, samples: Samples) -> StepOutcome:
        outcome = StepOutcome([], [])
        rows = step.packed.sampled
        self._append_tokens(step, samples, outcome)
        for prefill in step.schedule.prefills:
            self._end_prefill(prefill, outcome)
        for sequence, draft in step.schedule.drafts.items():
            if sequence.table:
                self._totals["drafted_tokens"] += len(draft)
        for candidates in samples.beams:
            state = rows.sequences[candidates.first_place].state
            if not state.scheduling.finished:
                self._advance_beams(state, candidates, samples, outcome)
        return outcome

    def _end_prefill(self, prefill: Prefill, outcome: StepOutcome) -> None:
        """If this prefill completed its prompt, record the prompt's tokens and first-token time.

        A request with `max_tokens=0` is also marked as finished.
        """
        state = prefill.state
        if state.scheduling.finished or not prefill.complete:
            return
        if state.timing.first_token_seconds is None:
            state.timing.note_first_token()
            self._totals["prompt_tokens"] += len(state.request.prompt)
            self._totals["cached_tokens"] += state.scheduling.cached_tokens
        if prefill.sampled:
            return
        for sequence in state.sequences:
            assert sequence.choice
            sequence.choice.end_empty()
            sequence.finished = True
        outcome.advanced.extend(state.sequences)

    def _append_tokens(self, step: Step, samples: Samples, outcome: StepOutcome) -> None:
        """Append each row's token to its sequence. This loop is most of a large batch's cost."""
        grown = []
        accepted = 0
        rows, late = step.packed.sampled, step.late
        drafts = rows.drafts
        states = step.packed.taps.new_states if step.packed.taps else {}
        has_details = bool(samples.scores or samples.logits or states)
        for place, (sequence, token) in enumerate(zip(rows.sequences, samples.tokens, strict=True)):
            choice = sequence.choice
            if sequence.finished or choice is None or (late and sequence.state in late):
                continue
            follows_draft = place in drafts
            if follows_draft and not _was_accepted(sequence, rows, place):
                continue
            if token == NO_TOKEN:
                outcome.dead_ends.append(sequence.state)
                continue
            sequence.tokens.append(token)
            choice.append(token)
            if has_details:
                choice.add_details(samples.scores.get(place), samples.logits.get(place))
                if place in states and (reader := sequence.state.reader):
                    reader.add_new(choice, states[place])
            sequence.finished = choice.text_state.finish_reason is not None
            if follows_draft:
                accepted += 1
            else:
                grown.append(sequence)
        self._totals["generated_tokens"] += len(grown) + accepted
        self._totals["accepted_tokens"] += accepted
        outcome.advanced.extend(grown)

    def _advance_beams(
        self,
        state: RequestState,
        candidates: BeamCandidates,
        samples: Samples,
        outcome: StepOutcome,
    ) -> None:
        """Give each beam its parent's tokens and its new token, or finish the search."""
        assert state.beam_search
        try:
            steps = state.beam_search.advance(candidates, samples)
        except DeadEndError:
            outcome.dead_ends.append(state)
            return
        if not steps:
            for sequence in state.sequences:
                sequence.finished = True
            outcome.advanced.extend(state.sequences)
            return
        self._totals["generated_tokens"] += len(steps)
        # A sequence that holds no beam must still be as long as the others.
        steps += steps[:1] * (len(state.sequences) - len(steps))
        start = state.prompt_end
        outputs = [sequence.tokens[start:] for sequence in state.sequences]
        for sequence, (parent, token) in zip(state.sequences, steps, strict=True):
            if parent != sequence.index:
                sequence.tokens[start:] = outputs[parent]
            sequence.tokens.append(token)
            sequence.parent = parent


class StreamPacer:
    """Batches streamed tokens into `Output`s, to limit the outputs a second over all streams.

    A choice has an output ready once it has `stream_interval` unsent tokens. Its first and last
    outputs are sent at once. The others are held, and `flush` sends them together for all streams.
    Held tokens stay in their `Choice`, so holding costs nothing for each token.
    """

    def __init__(self) -> None:
        self._held: dict[Choice, RequestState] = {}
        self._flushed = 0.0

    def add(self, advanced: list[Sequence]) -> list[Output]:
        """Return the outputs to send at once for sequences that have just gained tokens or ended.

        Those are a choice's first and last outputs. Any other that is ready is held for `flush`.
        """
        outputs = []
        for sequence in advanced:
            state = sequence.state
            choice = sequence.choice
            if not (state.request.stream and choice) or state.scheduling.finished:
                continue
            if sequence.finished:
                self._held.pop(choice, None)
                outputs.append(state.take_output(choice))
            elif len(choice.unsent) >= state.options.stream_interval:
                if choice.has_sent:
                    self._held[choice] = state
                else:
                    outputs.append(state.take_output(choice))
        return outputs

    def flush(self, rate: float) -> list[Output]:
        """Return all the held outputs if a flush is due, and otherwise an empty list.

        Flushes are spaced to give about `rate` outputs a second over all requests.

        Nothing is held for much over a second, however many requests there are.
        """
        now = time.monotonic()
        if now - self._flushed < min(len(set(self._held.values())) / rate, _LONGEST_HOLD_SECONDS):
            return []
        self._flushed = now
        held, self._held = self._held, {}
        return [state.take_output(choice) for choice, state in held.items()]

    def take(self, state: RequestState) -> list[Output]:
        """Remove and return one request's held outputs, without waiting for the next flush."""
        choices = (sequence.choice for sequence in state.sequences)
        return [state.take_output(one) for one in choices if one and self._held.pop(one, None)]


def limiting_option(options: Options) -> str:
    """Return the name of the option to blame in the error when every token is ruled out.

    That is the request's constraint if it has one, then `allowed_token_ids`, then
    `no_repeat_ngram_size`, and otherwise `bad_words`.
    """
    names = (*CONSTRAINT_OPTIONS, "allowed_token_ids", "no_repeat_ngram_size")
    return next((name for name in names if getattr(options, name)), "bad_words")


def _was_accepted(sequence: Sequence, rows: LogitRows, place: int) -> bool:
    """Whether all the draft tokens before logits row `place` were accepted, so the row counts."""
    generated = len(sequence.tokens) - sequence.state.prompt_end
    return (
        bool(generated == rows.generated[place]) and sequence.tokens[-1] == rows.drafts[place][-1]
    )
