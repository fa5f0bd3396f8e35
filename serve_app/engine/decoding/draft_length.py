"""How far a draft model should guess: as far as writes the most tokens in a given time.

A `cost` is that of making and checking one draft token, as a share of the model's step.
"""

from dataclasses import dataclass
from itertools import accumulate

LONGEST_REST = 16
"""A source of drafts that keeps failing is tried again after this many tokens."""
_MEMORY = 0.95
"""The weight that a record keeps at each step."""
_USUAL_PROBABILITY = 0.3
"""What a small model gives to its own picks in prose, on average."""


def _rates(acceptance: float, cost: float, most: int) -> list[float]:
    """Tokens written in the time of a plain step, for each length of draft from 0 to `most`."""
    expected_tokens = accumulate(acceptance**place for place in range(most + 1))
    return [tokens / (1 + cost * length) for length, tokens in enumerate(expected_tokens)]


def best_draft_length(acceptance: float, cost: float, most: int) -> int:
    """For drafts whose length is chosen before they are made."""
    rates = _rates(acceptance, cost, most)
    return rates.index(max(rates))


@dataclass
class Stopping:
    """Ends one draft once the draft model has been too unsure of its tokens so far."""

    acceptance: float
    break_even: float
    """The chance of being accepted at which one more token repays its cost."""
    survival: float = 1
    """The chance that all the tokens so far will be accepted."""

    def goes_on(self, probability: float) -> bool:
        """After a token that the draft model gave this probability."""
        # Rejections are about in proportion to the probability that it gave to other tokens.
        doubt = (1 - probability) / (1 - _USUAL_PROBABILITY)
        self.survival *= max(1 - (1 - self.acceptance) * doubt, 0)
        return self.survival * self.acceptance >= self.break_even


@dataclass
class Record:
    """How often the draft model has lately been right about one sequence."""

    right: float = 2
    tried: float = 3
    last_end: int = 0
    unchecked: int = 0
    """The length of the draft that followed `last_end`, until it has been counted."""

    def worthwhile(self, end: int, cost: float, most: int, stops_early: bool) -> int:
        """How many tokens to draft, or with `stops_early` how many at most."""
        if self.unchecked and end > self.last_end:
            accepted = min(end - self.last_end - 1, self.unchecked)
            self.right = _MEMORY * self.right + accepted
            self.tried = _MEMORY * self.tried + min(accepted + 1, self.unchecked)
            self.unchecked = 0
        if count := best_draft_length(self.right / self.tried, cost, most):
            return most if stops_early else count
        is_due_a_trial = cost < 1 and end - self.last_end >= LONGEST_REST
        return min(most, 1) if is_due_a_trial else 0

    def stopping(self, cost: float, most: int) -> Stopping:
        acceptance = self.right / self.tried
        return Stopping(acceptance, cost * max(_rates(acceptance, cost, most)))

    def note_draft(self, end: int, length: int) -> None:
        self.last_end = end
        self.unchecked = length
