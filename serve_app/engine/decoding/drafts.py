"""Speculative decoding: adds draft tokens to a step that is small enough to verify them cheaply."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Protocol
from weakref import WeakKeyDictionary

from serve_app.engine.decoding.draft_length import LONGEST_REST, Record, Stopping
from serve_app.engine.scheduling.kv_cache import KVCacheManager
from serve_app.engine.scheduling.scheduler import Schedule
from serve_app.engine.scheduling.sequences import Sequence
from serve_app.settings.engine import Device

MATCH_LENGTHS = (5, 3)
"""The n-gram sizes that prompt lookup searches for, in order."""
_WORTH_A_WAIT = 0.25
"""The share of a GPU step's sequences that must have a prompt lookup draft for any to be used.

A step with drafts cannot overlap with the next step, so a few drafts cost more than they gain.
"""
FREE_ROWS: dict[Device, int] = {"cpu": 6, "cuda": 64}
"""Up to about this many rows, a step costs little more than reading the weights does."""


class Guesser(Protocol):
    """The interface of `engine.draft_model.DraftModel`, declared here to avoid importing torch."""

    cost: float
    most_sequences: int
    stops_early: bool

    def guess(
        self, sequences: list[Sequence], count: int, stopping: list[Stopping] | None = None
    ) -> list[list[int]]: ...


@dataclass
class _Lookup:
    """Prompt lookup (n-gram speculation) for one sequence.

    It finds an earlier occurrence of the sequence's last few tokens, and guesses what followed.
    """

    text: str = ""
    """The sequence with one character for each token, because `str.rfind` is fast."""
    expected_length: int = 0
    """The length that the sequence reaches if the latest draft's first token is accepted."""
    rest: int = 0
    """The back-off in tokens, which doubles with each draft that is wholly rejected."""
    resume_at: int = 0
    """The sequence length at which the back-off ends."""

    def guess(self, tokens: list[int], end: int, count: int) -> list[int]:
        """Return up to `count` tokens that may follow the sequence's first `end` tokens.

        The last of those `end` tokens may still be on the device, and so be missing from `tokens`.
        That token is then guessed too, and the draft continues from the guess.
        """
        if self.expected_length:
            failed = end < self.expected_length
            self.rest = min(2 * self.rest + 1, LONGEST_REST) if failed else 0
            self.resume_at = end + self.rest - 1
            self.expected_length = 0
        if end < self.resume_at:
            return []
        # A token that is still on the device is guessed too, and the draft goes on from there.
        unknown = end - len(tokens)
        self.text += "".join(map(chr, tokens[len(self.text) :]))
        for length in MATCH_LENGTHS:
            found = self.text.rfind(self.text[-length:], 0, len(tokens) - 1)
            if found >= 0:
                following = tokens[found + length : found + length + count + 1]
                return list(islice(cycle(following), unknown, unknown + count))
        return []

    def note_draft(self, end: int, length: int) -> None:
        self.expected_length = end + 2


class Drafter:
    """Proposes draft tokens for a step: by prompt lookup, or else with a draft model."""

    def __init__(
        self,
        cache: KVCacheManager,
        length: int,
        rows: int,
        *,
        overlaps: bool,
        model: Guesser | None = None,
    ) -> None:
        self._cache = cache
        self._length = length
        self._rows = rows
        self._model = model
        self._least_share = _WORTH_A_WAIT if overlaps else 0
        self._lookups: WeakKeyDictionary[Sequence, _Lookup] = WeakKeyDictionary()
        self._records: WeakKeyDictionary[Sequence, Record] = WeakKeyDictionary()

    def waits_for(self, sampled: list[Sequence]) -> bool:
        """Whether the next step must wait for these sequences' sampled tokens to reach the host.

        It must if the draft model is going to draft for any of them, since it reads those tokens.
        """
        if self._model is None or len(sampled) > self._model.most_sequences:
            return False
        return bool(self._model_draft_lengths(sampled))

    def add_drafts(self, schedule: Schedule) -> None:
        """Add drafts to a schedule, while the step stays small and there are free KV blocks."""
        spare = self._rows - schedule.tokens
        if not self._length or spare <= 0:
            return
        ends = {sequence: sequence.computed + 1 for sequence in schedule.decodes}
        for prefill in schedule.prefills:
            if prefill.complete:
                ends |= {chunk.sequence: chunk.end for chunk in prefill.chunks}
        looked_up = self._look_up(ends)
        if len(looked_up) >= self._least_share * len(ends):
            for sequence, guess in looked_up.items():
                spare -= self._add(
                    schedule, sequence, ends[sequence], guess[:spare], self._lookups[sequence]
                )
        if self._model and len(ends) <= self._model.most_sequences:
            known = [one for one, end in ends.items() if end == len(one.tokens)]
            self._ask_the_model(
                schedule, [one for one in known if one not in schedule.drafts], spare
            )

    def _look_up(self, ends: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        guesses = {}
        for sequence, end in ends.items():
            if count := self._most_tokens(sequence, end):
                lookup = self._lookups.setdefault(sequence, _Lookup())
                if guess := lookup.guess(sequence.tokens, end, count):
                    guesses[sequence] = guess
        return guesses

    def _ask_the_model(self, schedule: Schedule, sequences: list[Sequence], spare: int) -> None:
        assert self._model
        counts = self._model_draft_lengths(sequences)
        if not counts or spare < len(counts):
            return
        longest = min(max(counts.values()), spare // len(counts))
        stopping = None
        if self._model.stops_early:
            stopping = [self._records[one].stopping(self._model.cost, longest) for one in counts]
        guesses = self._model.guess(list(counts), longest, stopping)
        for (sequence, count), guess in zip(counts.items(), guesses, strict=True):
            self._add(
                schedule, sequence, len(sequence.tokens), guess[:count], self._records[sequence]
            )

    def _model_draft_lengths(self, sequences: Iterable[Sequence]) -> dict[Sequence, int]:
        """Map each sequence that the draft model should draft for to the length of its draft."""
        assert self._model
        counts = {}
        for sequence in sequences:
            end = len(sequence.tokens)
            record = self._records.setdefault(sequence, Record())
            most = self._most_tokens(sequence, end)
            if count := record.worthwhile(end, self._model.cost, most, self._model.stops_early):
                counts[sequence] = count
        return counts

    def _most_tokens(self, sequence: Sequence, end: int) -> int:
        """Return the longest draft that a sequence of `end` tokens may have."""
        state = sequence.state
        chain = state.request.chain
        # Mirostat's next draw depends on how likely its last one was.
        if state.beam_search or (chain and "mirostat" in chain.stages):
            return 0
        if state.masking.masks_first:  # The grammar masks for a draft would come late.
            return 0
        return max(min(self._length, state.max_length - end - 1), 0)

    def _add(
        self,
        schedule: Schedule,
        sequence: Sequence,
        end: int,
        draft: list[int],
        source: _Lookup | Record,
    ) -> int:
        """Schedule a draft and return its length, or return 0 if too few KV blocks are free.

        `end` is the position of the draft's first token. `source` tracks the acceptance rate of the
        prompt lookup or draft model that proposed it.
        """
        if not draft or not self._cache.reserve([(sequence, end + len(draft))], schedule.copies):
            return 0
        schedule.drafts[sequence] = draft
        source.note_draft(end, len(draft))
        return len(draft)
