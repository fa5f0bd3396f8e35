"""The host's half of beam search, with the results of transformers' `generate`.

The device ranks the candidates, and goes on with the best that are no end token. This follows it
by the same rule, and keeps the finished beams. Only a stop string can make it choose otherwise.
"""

import math
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.engine.decoding.choices import Choice
from serve_app.engine.decoding.samples import BeamCandidates, DeadEndError, Samples
from serve_app.engine.decoding.text import TextReader, TextState
from serve_app.protocol.messages import TokenScore


class Beam(NamedTuple):
    """A text, as its last token and the beam that it extends."""

    state: TextState
    score: float = 0.0
    before: "Beam | None" = None
    last: TokenScore = TokenScore(0, 0.0, ())
    logits: NDArray[np.float32] | None = None


class BeamSearch:
    def __init__(self, reader: TextReader) -> None:
        self._reader, self._options = reader, reader.request.options
        self.end_tokens = sorted(reader.ends)
        self._running = [Beam(reader.start())]
        self._finished: list[Beam] = []

    @property
    def scores(self) -> list[float]:
        """For each of the request's sequences. One that holds no beam can never be a parent."""
        unused = self._options.num_beams - len(self._running)
        return [beam.score for beam in self._running] + [-math.inf] * unused

    def advance(self, candidates: BeamCandidates, samples: Samples) -> list[tuple[int, int]]:
        """The parent and new token of each beam that goes on. None does once the search is over."""
        width = self._options.num_beams
        running: list[Beam] = []
        steps, finished = [], len(self._finished)
        for rank, (score, parent, token, logprob) in enumerate(zip(*candidates[1:], strict=True)):
            if score == -math.inf or len(running) == width:
                break
            before, place = self._running[parent], candidates.first_place + parent
            state, _ = self._reader.read(before.state, token)
            top = samples.scores[place].top if place in samples.scores else ()
            last = TokenScore(token, logprob, top)
            beam = Beam(state, score, before, last, samples.logits.get(place))
            if not state.finish_reason:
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
        # A constraint may allow fewer texts than were asked for.
        return list(map(self._as_choice, islice(cycle(self._finished), self._options.n)))

    def _as_choice(self, beam: Beam) -> Choice:
        choice, path = Choice(self._reader, 0), []
        choice.beam_score = self._normalised(beam)
        while beam.before:
            path.append(beam)
            beam = beam.before
        for step in reversed(path):
            choice.append(step.last.token)
            choice.add_details(step.last, step.logits)
        return choice

    def _normalised(self, beam: Beam, length: int | None = None) -> float:
        return float(beam.score / (length or beam.state.tokens) ** self._options.length_penalty)

    def _may_improve(self, best_running: Beam) -> bool:
        options = self._options
        if len(self._finished) < options.num_beams:
            return True
        if options.early_stopping is True:
            return False
        hopeful = options.early_stopping == "never" and options.length_penalty > 0
        bound = self._normalised(best_running, options.max_tokens if hopeful else None)
        return bound > self._normalised(self._finished[-1])
