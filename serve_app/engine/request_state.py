"""One request in the engine, from its arrival to its last token."""

import time
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.engine.decoding.beams import BeamSearch
from serve_app.engine.decoding.choices import Choice, best_choices, unfinished_choices
from serve_app.engine.decoding.grammar import Cursor
from serve_app.engine.decoding.text import TextReader
from serve_app.engine.sampling.params import sampling_params
from serve_app.engine.scheduling.sequences import Sequence
from serve_app.model.adapters.weights import NO_ADAPTER
from serve_app.protocol.intake import Intake
from serve_app.protocol.messages import Event, Request, TokenScore

SOFT_TOKEN = 0
"""Holds the place of each soft prompt embedding. The salt keeps it apart from a real token."""


class MaskKey(NamedTuple):
    """Which of a request's rows in a step a grammar's mask is for."""

    branch: int
    draft: tuple[int, ...]


Masks = dict[MaskKey, bytes | None]


class PromptScores:
    """The scores and logits that a request asks of its own prompt."""

    def __init__(self, request: Request, vocab_size: int) -> None:
        self._request, offset = request, request.soft_tokens
        self.scores: list[TokenScore] = []
        self.logits: NDArray[np.float32] | None = None
        self.unread = range(0)
        """The positions whose logits no step has been asked for yet."""
        if request.return_logits:
            self.logits = np.empty((len(request.prompt), vocab_size), np.float32)
            self.unread = range(offset, offset + len(request.prompt))
        elif request.score_from is not None:
            self.unread = range(offset + request.score_from - 1, offset + len(request.prompt) - 1)

    def take_until(self, end: int) -> range:
        """The unread positions below `end`, which a step will now read."""
        count = max(end - self.unread.start, 0)
        taken, self.unread = self.unread[:count], self.unread[count:]
        return taken

    def target(self, position: int) -> int:
        """The prompt token that a position predicts. The last position's score is not kept."""
        prompt = self._request.prompt
        return prompt[min(position - self._request.soft_tokens + 1, len(prompt) - 1)]

    def add(self, position: int, score: TokenScore, logits: NDArray[np.float32] | None) -> None:
        request = self._request
        index = position - request.soft_tokens
        if request.score_from is not None and request.score_from <= index + 1 < len(request.prompt):
            self.scores.append(score)
        if self.logits is not None:
            self.logits[index] = logits


class RequestState:
    """A request's sequences, which share its prompt, and how far it has come.

    Positions count from the start of the soft prompt, if there is one.
    """

    def __init__(
        self,
        request: Request,
        intake: Intake,
        cursors: list[Cursor],
        adapter_slot: int = NO_ADAPTER,
    ) -> None:
        options = request.options
        self.request, self.options, self.cursors = request, options, cursors
        self.adapter_slot, self.branches = adapter_slot, options.branches
        self.padding_stops = _padding_among(options.stop_token_ids, intake)
        """Stop tokens that the sampler would otherwise rule out, as standing for no text."""
        self.sampling_params = sampling_params(options, request, unmasks=bool(self.padding_stops))
        self.prompt_end = request.soft_tokens + len(request.prompt)
        self.max_length = self.prompt_end + options.max_tokens
        self.fork_point = self.prompt_end - 1
        """Each branch computes the last prompt token itself, and so has logits of its own."""
        self.window = options.attention_window or 0
        # A scored token must not see itself, so the bidirectional part ends before it.
        unscored = min(request.score_from or len(request.prompt), len(request.prompt))
        self.bidirectional = request.soft_tokens + unscored if options.prefix_lm else 0
        self.cache_salt = None if options.prefix_lm else _cache_salt(request)
        """None if its KV must not be reused."""
        self.cacheable = 0 if options.prefix_lm else self.max_length
        """How many leading positions may go into the prefix cache."""

        reader = TextReader(request, intake.tokenizer, intake.card.end_tokens)
        prompt = [*[SOFT_TOKEN] * request.soft_tokens, *request.prompt]
        self.prompt_scores = PromptScores(request, intake.card.config.vocab_size)
        self.beam_search = BeamSearch(reader) if options.num_beams > 1 else None
        self._choices = [] if self.beam_search else unfinished_choices(reader)
        self.sequences = [
            Sequence(self, choice.index, [*prompt, *choice.delivered], choice)
            for choice in self._choices
        ]
        """Those that have not finished."""
        if self.beam_search:
            self.sequences = [Sequence(self, n, list(prompt), None) for n in range(self.branches)]
            # A beam's own blocks hold whatever was last written there, not its history.
            self.cacheable = min(self.cacheable, self.fork_point)

        # The scheduler changes these.
        self.forked = False
        """Whether the branches have the prompt's KV. Until then, the first computes it for all."""
        self.decode_rows: list[int] = []
        """Its sequences' rows in the table, once each has only its newest token to compute."""
        self.preempted = self.finished = False
        self.cached_tokens = 0

        # GrammarMasks changes these.
        self.masks: Masks = {}
        self.masks_first = False
        """Whether its masks are computed before it joins a step, and not during the step."""
        self.sits_out = False

        self.arrival = time.monotonic()
        self.queue_seconds: float | None = None
        self.first_token_seconds: float | None = None

    @property
    def reusable(self) -> int:
        """How many tokens may come from the prefix cache, which holds no logits."""
        last = self.fork_point if len(self.sequences) > 1 else len(self.sequences[0].tokens) - 1
        unread = self.prompt_scores.unread
        return min(last, unread.start) if unread else last

    @property
    def outstanding_tokens(self) -> int:
        prompt = max(self.prompt_end - self.sequences[0].computed, 0)
        generated = (len(sequence.tokens) - self.prompt_end for sequence in self.sequences)
        return prompt + sum(map(self.request.expected_tokens, generated))

    @property
    def blocks_held(self) -> int:
        return sum(map(bool, {block for sequence in self.sequences for block in sequence.blocks}))

    def count_reuse(self, before: int) -> None:
        """The prefix cache has brought its first sequence on from `before` tokens."""
        if not self.preempted:
            reached = min(self.sequences[0].computed, self.prompt_end)
            self.cached_tokens += max(reached - max(before, self.request.soft_tokens), 0)

    def final_events(self) -> list[Event]:
        """All the events of a finished request that does not stream."""
        choices = self._choices
        if self.beam_search:
            choices = self.beam_search.best_choices()
        elif self.options.ranked:
            choices = best_choices(choices, self.options.n)
        if self.options.ranked:
            for rank, choice in enumerate(choices):
                choice.index = rank
            choices = [choice for choice in choices if choice.index not in self.request.progress]
        return [self.take_event(choice) for choice in choices]

    def take_event(self, choice: Choice) -> Event:
        """What a choice has gained since its last event."""
        is_first, event = not choice.begun, choice.take_event()
        if is_first and self.request.score_from is not None:
            event.prompt_scores = self.prompt_scores.scores
        if event.finish_reason:
            self._add_totals(event, choice.state.tokens - len(choice.delivered))
        return event

    def _add_totals(self, event: Event, generated: int) -> None:
        event.cached_tokens = self.cached_tokens
        event.queue_seconds = self.queue_seconds
        event.first_token_seconds = self.first_token_seconds
        if generated > 1:
            decoding = time.monotonic() - self.arrival - (self.first_token_seconds or 0)
            event.token_seconds = decoding / (generated - 1)
        event.prompt_logits = logits = self.prompt_scores.logits
        if logits is not None and event.logits is None:
            event.logits = np.empty((0, logits.shape[1]), np.float32)


def _cache_salt(request: Request) -> bytes:
    """All that shapes its KV apart from the tokens, and its API key.

    A hit shows in `cached_tokens` and in the time taken, so a shared cache would let one key test
    guesses at another's prompts.
    """
    options, adapter = request.options, request.adapter and request.adapter.version
    window = options.attention_window or 0
    return repr((options.soft_prompt, window, adapter, request.key_id)).encode()


def _padding_among(tokens: tuple[int, ...], intake: Intake) -> list[int]:
    return sorted(set(tokens).intersection(intake.tokenizer.padding_rows)) if tokens else []
