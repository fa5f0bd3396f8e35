"""Beam search, with the results of transformers' `generate`."""

import math
from dataclasses import dataclass
from itertools import cycle, islice

from serve_app.engine.decoding.choices import Choice, ranked_events
from serve_app.engine.decoding.picks import Candidate, DeadEndError, Growth, Pick
from serve_app.engine.decoding.text import TextReader, TextState
from serve_app.protocol.messages import Event


@dataclass(frozen=True)
class Beam:
    state: TextState
    merit: float = 0.0
    path: tuple[tuple[Candidate, Pick], ...] = ()


class BeamSearch:
    def __init__(self, reader: TextReader) -> None:
        self._reader = reader
        self._options = reader.request.options
        self._running = [Beam(reader.start())]
        self._finished: list[Beam] = []
        self.outputs: list[list[int]] = [[]]

    def branches(self) -> list[int]:
        return list(range(len(self._running)))

    def logprob(self, branch: int) -> float:
        return self._running[branch].merit

    def advance(self, picks: list[list[Pick]], drafts: list[list[int]]) -> list[Growth]:
        width = self._options.num_beams
        # Twice the width, so that enough go on even if every beam's best token ends it.
        ranking = sorted(
            (
                (beam.merit + candidate.merit, place, candidate)
                for place, beam in enumerate(self._running)
                for candidate in picks[place][0].candidates[: 2 * width]
                if candidate.merit > -math.inf
            ),
            key=lambda entry: -entry[0],
        )[: 2 * width]
        running: list[Beam] = []
        growths = []
        for rank, (merit, place, candidate) in enumerate(ranking):
            parent = self._running[place]
            state, _ = self._reader.read(parent.state, candidate.score.token)
            beam = Beam(state, merit, (*parent.path, (candidate, picks[place][0])))
            if state.finish_reason and rank < width:
                self._finished.append(beam)
            elif not state.finish_reason and len(running) < width:
                running.append(beam)
                growths.append(Growth(place, [candidate.score.token]))
        self._finished = sorted(self._finished, key=lambda beam: -self._score(beam))[:width]
        if not (running or self._finished):
            raise DeadEndError
        self._running = running if running and self._may_improve(running[0]) else []
        return growths if self._running else []

    def events(self) -> list[Event]:
        if self._running:
            return []
        best = []
        # A constraint may allow fewer texts than were asked for.
        for beam in islice(cycle(self._finished), self._options.n):
            choice = Choice(self._reader, 0)
            for candidate, pick in beam.path:
                choice.append(candidate.score, pick.logits)
            choice.unsent.beam_score = self._score(beam)
            best.append(choice)
        return ranked_events(best, self._reader.request.progress)

    def _score(self, beam: Beam, length: int | None = None) -> float:
        return float(beam.merit / (length or beam.state.tokens) ** self._options.length_penalty)

    def _may_improve(self, best_running: Beam) -> bool:
        options = self._options
        if len(self._finished) < options.num_beams:
            return True
        if options.early_stopping is True:
            return False
        hopeful = options.early_stopping == "never" and options.length_penalty > 0
        bound = self._score(best_running, options.max_tokens if hopeful else None)
        return bound > self._score(self._finished[-1])
