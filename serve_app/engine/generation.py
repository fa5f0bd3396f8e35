"""One request in the engine, from its arrival to its last token."""

import math
import time

import numpy as np
from numpy.typing import NDArray

from serve_app.engine.decoding.beams import BeamSearch
from serve_app.engine.decoding.choices import IndependentChoices
from serve_app.engine.decoding.grammar import Cursor
from serve_app.engine.decoding.text import TextReader
from serve_app.engine.scheduling.sequence import Sequence
from serve_app.model.adapters.weights import NO_ADAPTER
from serve_app.protocol.intake import Intake
from serve_app.protocol.messages import Event, Request, TokenScore

SOFT_TOKEN = 0
"""Holds the place of each soft prompt embedding. The salt keeps it apart from a real token."""


class Generation:
    """Sequences that share a prompt and advance together.

    Positions count from the start of the soft prompt, whose length is `offset`.
    """

    def __init__(
        self,
        request: Request,
        intake: Intake,
        cursors: list[Cursor],
        adapter_slot: int = NO_ADAPTER,
    ) -> None:
        config, options = intake.card.config, request.options
        self.request, self.options, self.cursors = request, options, cursors
        self.adapter_slot = adapter_slot
        self.offset = request.soft_tokens
        self.prompt_end = self.offset + len(request.prompt)
        self.window = options.attention_window or 0
        # A scored token must not see itself, so the bidirectional part ends before it.
        unscored = min(request.score_from or len(request.prompt), len(request.prompt))
        self.bidirectional = self.offset + unscored if options.prefix_lm else 0
        reader = TextReader(request, intake.tokenizer, intake.card.end_tokens)
        self.decoder = BeamSearch(reader) if options.num_beams > 1 else IndependentChoices(reader)
        shaping = (options.soft_prompt, self.window, request.adapter and request.adapter.version)
        salt = None if options.prefix_lm else repr(shaping).encode()
        prompt = [*[SOFT_TOKEN] * self.offset, *request.prompt]
        self.sequences = [Sequence(prompt + own, salt, self.window) for own in self.decoder.outputs]
        self.forked = False
        """Until then, the first sequence computes the prompt for all."""
        self.unreported = self._reported_positions()
        """Prompt positions whose logits are still to be read."""
        # Asked at every step.
        self.branches = options.branches
        self.random = not options.greedy and options.num_beams == 1
        self.scored = options.logprobs is not None or options.ranked
        self.masked = bool(cursors or request.allowed)
        # Mirostat's next draw depends on how likely its last one was.
        self.drafts = options.num_beams == 1 and not (
            request.chain and "mirostat" in request.chain.stages
        )
        self.penalised = options.repetition_penalty != 1 or any(
            (
                request.biases,
                request.bad_words,
                options.min_tokens,
                options.presence_penalty,
                options.frequency_penalty,
            )
        )
        self.cached_tokens = 0
        self.preempted = self.over = False
        self.ending = False
        """Whether the step that is on the device is sure to be its last."""
        self.arrival = time.monotonic()
        self.first_token_seconds: float | None = None
        self.queue_seconds: float | None = None
        self._prompt_scores: list[TokenScore] = []
        self._prompt_logits: NDArray[np.float32] | None = None
        self._vocab_size = config.vocab_size
        self._begun = set(request.progress)
        self._produced = [0] * options.n

    def _reported_positions(self) -> range:
        if self.request.return_logits:
            return range(self.offset, self.prompt_end)
        if self.request.score_from is not None:
            return range(self.offset + self.request.score_from - 1, self.prompt_end - 1)
        return range(0)

    @property
    def fork_point(self) -> int:
        """Each branch computes the last prompt token itself, and so has logits of its own."""
        return self.prompt_end - 1

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache, which holds no logits."""
        last = self.fork_point if len(self.sequences) > 1 else len(self.sequences[0].tokens) - 1
        return min(last, self.unreported.start) if self.unreported else last

    @property
    def outstanding_tokens(self) -> int:
        end = self.prompt_end + self.request.options.max_tokens
        prompt = max(self.prompt_end - self.sequences[0].computed, 0)
        return prompt + sum(end - len(sequence.tokens) for sequence in self.sequences)

    @property
    def decoding(self) -> bool:
        """Whether each sequence has only its last token to compute."""
        if len(self.sequences) == 1:
            return self.sequences[0].pending == 1
        return self.forked and all(sequence.pending == 1 for sequence in self.sequences)

    @property
    def blocks_held(self) -> int:
        return sum(map(bool, {block for sequence in self.sequences for block in sequence.blocks}))

    def note_reuse(self, before: int) -> None:
        """The cache has brought its first sequence on from `before` tokens."""
        if not self.preempted:
            gained = min(self.sequences[0].computed, self.prompt_end) - max(before, self.offset)
            self.cached_tokens += max(gained, 0)

    def next_token(self, position: int) -> int:
        """The prompt token that a position predicts. The last position's score is not kept."""
        return self.sequences[0].tokens[min(position + 1, self.prompt_end - 1)]

    def report(self, position: int, score: TokenScore, logits: NDArray[np.float32] | None) -> bool:
        """Keep what was asked of a prompt position. False if its logits were not finite."""
        request = self.request
        index = position - self.offset
        if request.score_from is not None and request.score_from <= index + 1 < len(request.prompt):
            self._prompt_scores.append(score)
        if logits is not None:
            if self._prompt_logits is None:
                self._prompt_logits = np.empty((len(request.prompt), len(logits)), np.float32)
            self._prompt_logits[index] = logits
        self.unreported = self.unreported[1:]
        return math.isfinite(score.logprob)

    def events(self) -> list[Event]:
        events, request = self.decoder.events(), self.request
        for event in events:
            if request.score_from is not None and event.index not in self._begun:
                event.prompt_scores = self._prompt_scores
            self._begun.add(event.index)
            self._produced[event.index] += len(event.token_ids)
            if event.finish_reason:
                event.cached_tokens = self.cached_tokens
                event.first_token_seconds = self.first_token_seconds
                event.queue_seconds = self.queue_seconds
                if (gaps := self._produced[event.index] - 1) > 0:
                    event.token_seconds = (
                        time.monotonic() - self.arrival - (self.first_token_seconds or 0)
                    ) / gaps
                event.prompt_logits = self._prompt_logits
                if request.return_logits and event.logits is None:
                    event.logits = np.empty((0, self._vocab_size), np.float32)
        return events
