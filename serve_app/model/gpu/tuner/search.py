"""The tuner's search: the order in which candidate tiles are tried, and the rule for a winner."""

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
"""The speed-up over the default that a candidate needs, in every round of two trials."""
NOISE = 1.01
"""The most by which a winning candidate may be slower than the default on any workload."""
SECONDS_A_TRIAL = 60
"""A trial's time limit, which allows for starting a process and compiling a kernel."""

RunTrial = Callable[[Slot, Tile, float], Times]
"""A function of (slot, tile, deadline) that times the tile, or raises `CallFailed`."""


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
    """A search for each kernel's fastest tile sizes.

    It may be stopped after any trial, and `tuning` then returns the best tiles found so far.
    """

    lineup: Lineup
    run_trial: RunTrial
    deadline: float
    choices: dict[Slot, Choice] = field(default_factory=dict)
    """The best tile so far, for each slot whose default has been timed."""
    failures: list[Failure] = field(default_factory=list)

    def trials(self) -> list[tuple[Slot, Tile]]:
        """Return every (slot, candidate tile) to time, taking one from each kernel's list in turn.

        If the deadline ends the search early, every kernel has then had a similar number of trials.
        """
        queues = [[(slot, tile) for tile in own] for slot, own in self.lineup.candidates.items()]
        return [trial for turn in zip_longest(*queues) for trial in turn if trial]

    def run(self) -> Iterator[None]:
        """Run the trials until they end or the deadline comes, and yield after each candidate."""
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
        if slot not in self.choices:  # The default failed, so there is nothing to compare with.
            return
        for _ in range(2):
            times = self._time(slot, tile)
            if (speed_up := proven_speed_up(times)) <= self.choices[slot].speed_up:
                return
        # Keep the second trial's times: the first's are biased, having been selected as good.
        self.choices[slot] = Choice(tile, times, speed_up)

    def _time(self, slot: Slot, tile: Tile) -> Times:
        return self.run_trial(slot, tile, min(self.deadline, time.monotonic() + SECONDS_A_TRIAL))


def proven_speed_up(times: Times) -> float:
    """Return a candidate tile's speed-up over the default, in the worst of the timing rounds.

    A round's speed-up is the geometric mean over the workloads.

    Returns 1 if the worst is below LEAST_GAIN, or if the candidate is slower on some workload.
    """
    ratios = [[before / after for before, after in rounds] for rounds in times.values()]
    worst = min(map(geometric_mean, zip(*ratios, strict=True)))
    never_slower = all(median(rounds) * NOISE >= 1 for rounds in ratios)
    return worst if worst >= LEAST_GAIN and never_slower else 1.0
