"""Guesses at a sequence's next tokens, looked up in its own text."""

from dataclasses import dataclass
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from serve_app.engine.scheduling.paging import Pager
from serve_app.engine.scheduling.sequence import Sequence
from serve_app.engine.scheduling.turns import Turn
from serve_app.settings.engine import Device

MATCH_LENGTHS = (5, 3)
LONGEST_REST = 16
_WORTH_A_WAIT = 0.25
"""The next step must wait for one with drafts, so this share of its requests must have some."""
FREE_ROWS: dict[Device, int] = {"cpu": 6, "cuda": 64}
"""Up to about this many rows, a step costs what reading the weights costs."""


@dataclass
class _Lookup:
    text: str = ""
    """A character for each token, because `str.rfind` is fast."""
    expected_length: int = 0
    """If the sequence is shorter than this at its next turn, the last draft failed outright."""
    rest: int = 0
    resume_at: int = 0


class Drafter:
    def __init__(self, pager: Pager, length: int, rows: int, overlaps: bool) -> None:
        self._pager, self._length, self._rows = pager, length, rows
        self._least_share = _WORTH_A_WAIT if overlaps else 0
        self._lookups: WeakKeyDictionary[Sequence, _Lookup] = WeakKeyDictionary()

    def add_drafts(self, turns: list[Turn]) -> None:
        """Fill a small step's spare rows, as far as there are spare blocks."""
        spare = self._rows - sum(turn.tokens for turn in turns)
        guesses = []
        for turn in turns if self._length and spare > 0 else ():
            generation, options = turn.generation, turn.generation.options
            for chunk in turn.chunks if generation.drafts and turn.complete else ():
                left = generation.prompt_end + options.max_tokens - chunk.end
                if draft := self._guess(chunk.sequence, min(self._length, left - 1)):
                    guesses.append((turn, chunk, draft))
        if len(guesses) < self._least_share * len(turns):
            return
        for turn, chunk, guess in guesses:
            draft, sequence = guess[:spare], chunk.sequence
            if draft and self._pager.reserve([(sequence, chunk.end + len(draft))], turn.copies):
                chunk.draft = draft
                spare -= len(draft)
                self._lookups[sequence].expected_length = chunk.end + 2

    def _guess(self, sequence: Sequence, count: int) -> list[int]:
        tokens, lookup = sequence.tokens, self._lookups.setdefault(sequence, _Lookup())
        if lookup.expected_length:
            failed = len(tokens) < lookup.expected_length
            lookup.rest = min(2 * lookup.rest + 1, LONGEST_REST) if failed else 0
            lookup.resume_at, lookup.expected_length = len(tokens) + lookup.rest - 1, 0
        if count <= 0 or len(tokens) < lookup.resume_at:
            return []
        # A token that is still on the device is guessed too, and the draft goes on from there.
        known = len(tokens) - sequence.presumed
        lookup.text += "".join(map(chr, tokens[len(lookup.text) : known]))
        for length in MATCH_LENGTHS:
            found = lookup.text.rfind(lookup.text[-length:], 0, known - 1)
            if found >= 0:
                following = tokens[found + length : min(found + length + count + 1, known)]
                return list(islice(cycle(following), sequence.presumed, sequence.presumed + count))
        return []
