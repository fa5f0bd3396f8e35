"""Chooses how many tokens a draft model guesses, so as to generate the most tokens a second.

Throughout, `cost` is the time to make and verify one draft token, as a share of the main model's
step, and `acceptance` is the chance that a draft token is right.
"""

from dataclasses import dataclass
from itertools import accumulate

LONGEST_REST = 16
"""The most tokens for which drafting pauses after rejected drafts, before it is tried again."""
_MEMORY = 0.95
"""The factor by which a `Record`'s counts decay with each draft."""
_USUAL_PROBABILITY = 0.3
"""The mean probability that a small model gives to the tokens that it picks, in prose."""


def _rates(acceptance: float, cost: float, most: int) -> list[float]:
    """Return the expected speed-up over plain decoding, for each draft length from 0 to `most`."""
    expected_tokens = accumulate(acceptance**place for place in range(most + 1))
    return [tokens / (1 + cost * length) for length, tokens in enumerate(expected_tokens)]


def best_draft_length(acceptance: float, cost: float, most: int) -> int:
    """Return the fixed draft length, up to `most`, with the highest expected speed-up."""
    rates = _rates(acceptance, cost, most)
    return rates.index(max(rates))


@dataclass
class Stopping:
    """The rule that ends one draft early, once its next token is unlikely to repay its cost."""

    acceptance: float
    break_even: float
    """The chance of acceptance at which one more draft token repays its cost."""
    survival: float = 1
    """The estimated chance that all the draft's tokens so far will be accepted."""

    def goes_on(self, probability: float) -> bool:
        """Return whether to draft another token, and update the estimate in `survival`.

        `probability` is the probability that the draft model gave to the token that it just picked.
        """
        # A token is rejected roughly in proportion to the probability given to other tokens.
        doubt = (1 - probability) / (1 - _USUAL_PROBABILITY)
        self.survival *= max(1 - (1 - self.acceptance) * doubt, 0)
        return self.survival * self.acceptance >= self.break_even


@dataclass
class Record:
    """The draft model's recent acceptance rate on one sequence: `right` out of `tried` tokens."""

    right: float = 2
    tried: float = 3
    last_end: int = 0
    """The sequence's length when the latest draft was made."""
    unchecked: int = 0
    """The latest draft's length, until its result has been counted, and then 0."""

    def worthwhile(self, end: int, cost: float, most: int, stops_early: bool) -> int:
        """Return how many tokens the draft model should guess for a sequence of `end` tokens.

        The acceptance rate is first updated with the outcome of the previous draft. With
        `stops_early` the number is an upper limit, and a `Stopping` rule may end the draft sooner.
        """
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
