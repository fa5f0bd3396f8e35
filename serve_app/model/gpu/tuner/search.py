"""Which candidates are tried, in what order, and which of them win."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from statistics import geometric_mean, median
from typing import NamedTuple

from serve_app.model.gpu.tuner.child import CallFailed, TooSlow
from serve_app.model.gpu.tuner.trials import Lineup, Times
from serve_app.model.gpu.tuning import Slot, Tile, Tuning

LEAST_GAIN = 1.03
"""A candidate must be this many times as fast as the default, in every round of two trials."""
NOISE = 1.01
"""On no workload may it be slower by more than this."""
SECONDS_A_TRIAL = 60
"""Enough to start a process and compile a kernel. A trial that takes longer has hung."""

RunTrial = Callable[[Slot, Tile, float], Times]
"""Given a slot, a tile and a deadline. It raises `CallFailed` for a tile that does not work."""


class Choice(NamedTuple):
    tile: Tile
    times: Times
    speed_up: float = 1.0


class Failure(NamedTuple):
    slot: Slot
    tile: Tile
    cause: str


@dataclass
class Search:
    """It may be stopped after any trial, and then holds the winners so far."""

    lineup: Lineup
    run_trial: RunTrial
    deadline: float
    choices: dict[Slot, Choice] = field(default_factory=dict)
    """For each slot whose default has been timed."""
    failures: list[Failure] = field(default_factory=list)

    def trials(self) -> list[tuple[Slot, Tile]]:
        """Each slot's first candidate, then each one's second, so that time runs out evenly."""
        queues = [[(slot, tile) for tile in own] for slot, own in self.lineup.candidates.items()]
        return [trial for turn in zip_longest(*queues) for trial in turn if trial]

    def run(self) -> Iterator[None]:
        """Yields after each candidate. It ends early if the deadline comes."""
        for slot, tile in self.trials():
            try:
                self._try(slot, tile)
            except CallFailed as failure:
                if isinstance(failure, TooSlow) and time.monotonic() >= self.deadline:
                    return
                self.failures.append(Failure(slot, tile, str(failure)))
            yield

    def tuning(self) -> Tuning:
        tuning = self.lineup.defaults
        for slot, choice in self.choices.items():
            tuning = tuning.with_tile(slot, choice.tile)
        return tuning

    def _try(self, slot: Slot, tile: Tile) -> None:
        if tile == self.lineup.defaults.tile(slot):
            times = self._time(slot, tile)
            unchanged = {name: [(one, one) for one, _ in own] for name, own in times.items()}
            self.choices[slot] = Choice(tile, unchanged)
            return
        if slot not in self.choices:  # Its default has failed, so there is nothing to compare with.
            return
        for _ in range(2):
            times = self._time(slot, tile)
            if (speed_up := proven_speed_up(times)) <= self.choices[slot].speed_up:
                return
        # The second trial's figures, since the first's were picked for being good.
        self.choices[slot] = Choice(tile, times, speed_up)

    def _time(self, slot: Slot, tile: Tile) -> Times:
        return self.run_trial(slot, tile, min(self.deadline, time.monotonic() + SECONDS_A_TRIAL))


def proven_speed_up(times: Times) -> float:
    """The mean over the workloads in the candidate's worst round, or 1 if that does not count."""
    ratios = [[before / after for before, after in rounds] for rounds in times.values()]
    worst = min(map(geometric_mean, zip(*ratios, strict=True)))
    never_slower = all(median(rounds) * NOISE >= 1 for rounds in ratios)
    return worst if worst >= LEAST_GAIN and never_slower else 1.0
