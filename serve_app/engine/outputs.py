"""Hands a collected step's tokens to their sequences, and makes the outputs that callers get."""

from collections import Counter
from collections.abc import Callable

from serve_app.engine.decoding.samples import NO_TOKEN, BeamCandidates, DeadEndError, Samples
from serve_app.engine.request_state import RequestState
from serve_app.engine.sampling.rows import LogitRows
from serve_app.engine.scheduling.scheduler import Prefill, Scheduler
from serve_app.engine.scheduling.sequences import Sequence
from serve_app.engine.step import Step
from serve_app.protocol.messages import Output
from serve_app.protocol.options import CONSTRAINT_OPTIONS, Options

NOT_FINITE = "the model's logits are not finite for this prompt; a wider dtype may help"
DEAD_END = "the request's grammar, allowed tokens and bans leave no token that may come next"


class OutputProcessor:
    """Turns a step's samples into outputs, and ends the requests that they finish.

    A step may have been launched before its sequences ended. Their rows are passed over.
    """

    def __init__(
        self, scheduler: Scheduler, totals: Counter[str], forget: Callable[[RequestState], None]
    ) -> None:
        self._scheduler = scheduler
        self._totals = totals
        self._forget = forget

    def process(self, step: Step) -> list[Output]:
        samples, broken = step.collect()
        outputs = self.fail(broken, NOT_FINITE)
        cache = self._scheduler.cache
        rows = step.packed.sampled
        for sequence, end in step.packed.filled_blocks():
            if not sequence.finished and sequence.state not in step.late:
                cache.confirm(sequence, end)
        grown = [one for prefill in step.schedule.prefills for one in self._end_prefill(prefill)]
        grown += self._append_tokens(rows, samples, step.late, outputs)
        for sequence, draft in step.schedule.drafts.items():
            if sequence.table:
                cache.rewind(sequence)
                self._totals["drafted_tokens"] += len(draft)
        for state in step.late:
            for sequence in state.sequences:
                cache.rewind(sequence)
        for candidates in samples.beams:
            state = rows.sequences[candidates.first_place].state
            if not state.scheduling.finished:
                outputs += self._advance_beams(state, candidates, samples)
        return outputs + self._take_outputs(grown)

    def fail(
        self, requests: list[RequestState], error: str, field: str | None = None
    ) -> list[Output]:
        """`field` is the option at fault, if the requests themselves are."""
        outputs = []
        for state in requests:
            if not state.scheduling.finished:
                self._scheduler.remove(state)
                self._forget(state)
                name = state.request.id
                outputs.append(
                    Output(request_id=name, finish_reason="error", error=error, error_field=field)
                )
        return outputs

    def _end_prefill(self, prefill: Prefill) -> list[Sequence]:
        """Returns the sequences that end with it, because they want no new tokens."""
        state = prefill.state
        if state.scheduling.finished or not prefill.complete:
            return []
        if state.timing.first_token_seconds is None:
            state.timing.note_first_token()
            self._totals["prompt_tokens"] += len(state.request.prompt)
            self._totals["cached_tokens"] += state.scheduling.cached_tokens
        if prefill.sampled:
            return []
        for sequence in state.sequences:
            assert sequence.choice
            sequence.choice.end_empty()
            sequence.finished = True
        return list(state.sequences)

    def _append_tokens(
        self, rows: LogitRows, samples: Samples, late: set[RequestState], outputs: list[Output]
    ) -> list[Sequence]:
        """Returns the sequences that grew. This loop is most of what a large batch costs."""
        grown = []
        accepted = 0
        drafts = rows.drafts
        has_details = bool(samples.scores or samples.logits)
        for place, (sequence, token) in enumerate(zip(rows.sequences, samples.tokens, strict=True)):
            choice = sequence.choice
            if sequence.finished or choice is None or (late and sequence.state in late):
                continue
            follows_draft = place in drafts
            if follows_draft and not _was_accepted(sequence, rows, place):
                continue
            if token == NO_TOKEN:
                outputs += self._dead_end(sequence.state)
                continue
            sequence.tokens.append(token)
            choice.append(token)
            if has_details:
                choice.add_details(samples.scores.get(place), samples.logits.get(place))
            sequence.finished = choice.text_state.finish_reason is not None
            if follows_draft:
                accepted += 1
            else:
                grown.append(sequence)
        self._totals["generated_tokens"] += len(grown) + accepted
        self._totals["accepted_tokens"] += accepted
        return grown

    def _take_outputs(self, grown: list[Sequence]) -> list[Output]:
        outputs = []
        for sequence in grown:
            state = sequence.state
            choice = sequence.choice
            if (
                state.scheduling.finished or choice is None
            ):  # Another of its choices met a dead end.
                continue
            if state.request.stream and (
                sequence.finished or len(choice.unsent) >= state.options.stream_interval
            ):
                outputs.append(state.take_output(choice))
            if sequence.finished:
                self._scheduler.finish(sequence)
                if state.scheduling.finished:
                    outputs += self._conclude(state)
        return outputs

    def _advance_beams(
        self, state: RequestState, candidates: BeamCandidates, samples: Samples
    ) -> list[Output]:
        assert state.beam_search
        try:
            steps = state.beam_search.advance(candidates, samples)
        except DeadEndError:
            return self._dead_end(state)
        if not steps:
            self._scheduler.remove(state)
            return self._conclude(state)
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
        return []

    def _conclude(self, state: RequestState) -> list[Output]:
        self._forget(state)
        return [] if state.request.stream else state.final_outputs()

    def _dead_end(self, state: RequestState) -> list[Output]:
        return self.fail([state], DEAD_END, limiting_option(state.options))


def limiting_option(options: Options) -> str:
    """The option that most narrows which tokens may come."""
    names = (*CONSTRAINT_OPTIONS, "allowed_token_ids", "no_repeat_ngram_size")
    return next((name for name in names if getattr(options, name)), "bad_words")


def _was_accepted(sequence: Sequence, rows: LogitRows, place: int) -> bool:
    """Whether the sequence has just sampled the draft tokens that this row follows."""
    generated = len(sequence.tokens) - sequence.state.prompt_end
    return (
        bool(generated == rows.generated[place]) and sequence.tokens[-1] == rows.drafts[place][-1]
    )
