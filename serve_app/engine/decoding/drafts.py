"""Guesses at a sequence's next tokens, looked up in its own text."""

from dataclasses import dataclass
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from serve_app.engine.scheduling.kv_cache import KVCacheManager
from serve_app.engine.scheduling.scheduler import Schedule
from serve_app.engine.scheduling.sequences import Sequence
from serve_app.settings.engine import Device

MATCH_LENGTHS = (5, 3)
LONGEST_REST = 16
_WORTH_A_WAIT = 0.25
"""The next step must wait for one with drafts, so this share of its sequences must have some."""
FREE_ROWS: dict[Device, int] = {"cpu": 6, "cuda": 64}
"""Up to about this many rows, a step costs what reading the weights costs."""


@dataclass
class _Lookup:
    text: str = ""
    """A character for each token, because `str.rfind` is fast."""
    expected_length: int = 0
    """If the sequence is shorter than this at its next step, the last draft failed outright."""
    rest: int = 0
    resume_at: int = 0


class Drafter:
    """Proposes draft tokens for a step by prompt lookup."""

    def __init__(self, cache: KVCacheManager, length: int, rows: int, *, overlaps: bool) -> None:
        self._cache = cache
        self._length = length
        self._rows = rows
        self._least_share = _WORTH_A_WAIT if overlaps else 0
        self._lookups: WeakKeyDictionary[Sequence, _Lookup] = WeakKeyDictionary()

    def add_drafts(self, schedule: Schedule) -> None:
        """Fill a small step's spare rows, as far as there are spare blocks."""
        spare = self._rows - schedule.tokens
        if not self._length or spare <= 0:
            return
        ends = {sequence: sequence.computed + 1 for sequence in schedule.decodes}
        for prefill in schedule.prefills:
            if prefill.complete:
                ends |= {chunk.sequence: chunk.end for chunk in prefill.chunks}
        guesses = {
            sequence: guess
            for sequence, end in ends.items()
            if (guess := self._guess(sequence, end))
        }
        if len(guesses) < self._least_share * len(ends):
            return
        for sequence, guess in guesses.items():
            draft = guess[:spare]
            end = ends[sequence]
            if draft and self._cache.reserve([(sequence, end + len(draft))], schedule.copies):
                schedule.drafts[sequence] = draft
                spare -= len(draft)
                self._lookups[sequence].expected_length = end + 2

    def _guess(self, sequence: Sequence, end: int) -> list[int]:
        """What may follow its first `end` tokens, of which the last may still be on the device."""
        state = sequence.state
        tokens = sequence.tokens
        chain = state.request.chain
        # Mirostat's next draw depends on how likely its last one was.
        if state.beam_search or (chain and "mirostat" in chain.stages):
            return []
        if state.masking.masks_first:  # Its draft's masks would come late.
            return []
        if (lookup := self._lookups.get(sequence)) is None:
            lookup = self._lookups[sequence] = _Lookup()
        if lookup.expected_length:
            failed = end < lookup.expected_length
            lookup.rest = min(2 * lookup.rest + 1, LONGEST_REST) if failed else 0
            lookup.resume_at = end + lookup.rest - 1
            lookup.expected_length = 0
        count = min(self._length, state.max_length - end - 1)
        if count <= 0 or end < lookup.resume_at:
            return []
        # A token that is still on the device is guessed too, and the draft goes on from there.
        unknown = end - len(tokens)
        lookup.text += "".join(map(chr, tokens[len(lookup.text) :]))
        for length in MATCH_LENGTHS:
            found = lookup.text.rfind(lookup.text[-length:], 0, len(tokens) - 1)
            if found >= 0:
                following = tokens[found + length : found + length + count + 1]
                return list(islice(cycle(following), unknown, unknown + count))
        return []
