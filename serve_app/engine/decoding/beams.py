"""The host's half of beam search, which matches transformers' `generate`.

The device ranks the candidates, and continues with the best that are not end tokens. The host
applies the same rule to the same candidates, and keeps the finished beams. The two choose
differently only when a stop string ends a beam.
"""

import math
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np
from numpy.typing import NDArray

from serve_app.engine.decoding.choices import Choice
from serve_app.engine.decoding.detokenizer import Detokenizer, TextState
from serve_app.engine.decoding.samples import BeamCandidates, DeadEndError, Samples
from serve_app.protocol.messages import TokenScore


@dataclass(slots=True)
class Beam:
    """One hypothesis, stored as its last token and the beam that it extends."""

    score: float = 0.0
    """The sum of the tokens' log-probabilities, after penalties."""
    length: int = 0
    before: "Beam | None" = None
    token: int = 0
    text: TextState | None = None
    """The detokenizer's state, kept only if the request has stop strings."""
    details: tuple[TokenScore | None, NDArray[np.float32] | None] = (None, None)
    """The last token's score and the logits that it came from, if the request wants them."""


class BeamSearch:
    """One request's beam search: its running and finished hypotheses."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer
        self._options = detokenizer.request.options
        self.end_tokens = sorted(detokenizer.ends)
        self._running = [Beam(text=detokenizer.start() if self._options.stop else None)]
        self._finished: list[Beam] = []

    @property
    def scores(self) -> list[float]:
        """Each running beam's summed log-probability, padded with -inf up to `num_beams`.

        The padding is for sequences that hold no beam, so that they are never chosen as parents.
        """
        unused = self._options.num_beams - len(self._running)
        return [beam.score for beam in self._running] + [-math.inf] * unused

    def advance(self, candidates: BeamCandidates, samples: Samples) -> list[tuple[int, int]]:
        """Apply one step's candidates, and return the parent and new token of each running beam.

        The list is empty once the search is over. Raises DeadEndError if there is neither a running
        beam nor a finished one.
        """
        width = self._options.num_beams
        ends = self._detokenizer.ends
        length = self._running[0].length + 1
        is_last = length >= self._options.max_tokens
        running: list[Beam] = []
        steps = []
        finished = len(self._finished)
        for rank, score in enumerate(candidates.scores):
            if score == -math.inf or len(running) == width:
                break
            parent = candidates.parents[rank]
            token = candidates.tokens[rank]
            before = self._running[parent]
            beam = Beam(score, length, before, token)
            ended = is_last or token in ends
            if before.text:
                beam.text, _ = self._detokenizer.read(before.text, token)
                ended = beam.text.finish_reason is not None
            if samples.scores or samples.logits:
                beam.details = _details(candidates, rank, samples)
            if not ended:
                running.append(beam)
                steps.append((parent, token))
            elif rank < width:
                self._finished.append(beam)
        if len(self._finished) > finished:
            self._finished = sorted(self._finished, key=lambda one: -self._normalised(one))[:width]
        if not (running or self._finished):
            raise DeadEndError
        self._running = running if running and self._may_improve(running[0]) else []
        return steps if self._running else []

    def best_choices(self) -> list[Choice]:
        """Return the `n` best finished beams as choices."""
        # Beams are repeated if a constraint allows fewer texts than were asked for.
        return list(map(self._as_choice, islice(cycle(self._finished), self._options.n)))

    def _as_choice(self, beam: Beam) -> Choice:
        choice = Choice(self._detokenizer, 0)
        path = []
        choice.beam_score = self._normalised(beam)
        while beam.before:
            path.append(beam)
            beam = beam.before
        for step in reversed(path):
            choice.append(step.token)
            choice.add_details(*step.details)
        return choice

    def _normalised(self, beam: Beam, length: int | None = None) -> float:
        """Return a beam's score with the length penalty applied, for `length` or the beam's own."""
        return float(beam.score / (length or beam.length) ** self._options.length_penalty)

    def _may_improve(self, best_running: Beam) -> bool:
        """Whether the search should go on, by transformers' rules for `early_stopping`."""
        options = self._options
        if len(self._finished) < options.num_beams:
            return True
        if options.early_stopping is True:
            return False
        hopeful = options.early_stopping == "never" and options.length_penalty > 0
        bound = self._normalised(best_running, options.max_tokens if hopeful else None)
        return bound > self._normalised(self._finished[-1])


def _details(
    candidates: BeamCandidates, rank: int, samples: Samples
) -> tuple[TokenScore | None, NDArray[np.float32] | None]:
    """Return the log-probabilities and the logits to report for the beam candidate at `rank`.

    The top alternatives and the logits are those of the parent beam's row. Either result is None if
    the request does not want it.
    """
    place = candidates.first_place + candidates.parents[rank]
    if score := samples.scores.get(place):
        score = TokenScore(candidates.tokens[rank], candidates.logprobs[rank], score.top)
    return score, samples.logits.get(place)
