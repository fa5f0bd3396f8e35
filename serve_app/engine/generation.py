"""Everything that the engine keeps for one request."""

import math
import time

import numpy as np
from numpy.typing import NDArray

from serve_app.engine.beams import BeamSearch
from serve_app.engine.choices import Decoder, IndependentChoices
from serve_app.engine.intake import Intake
from serve_app.engine.job import Job, Turn
from serve_app.engine.messages import Event, Request, TokenScore
from serve_app.engine.penalties import Row, Rules
from serve_app.engine.text import TextReader


class Generation:
    def __init__(self, request: Request, intake: Intake) -> None:
        config = intake.card.config
        reader = TextReader(request, intake.tokenizer, config.eos_token_id)
        decoder = (BeamSearch if request.options.num_beams > 1 else IndependentChoices)(reader)
        self.decoder: Decoder = decoder
        self.job = Job(request, intake.card.soft_length(request.options), decoder.outputs)
        self.rules = Rules(self.job, intake.tokenizer, config.eos_token_id)
        self.arrival = time.monotonic()
        self.first_token_seconds: float | None = None
        self._prompt_scores: list[TokenScore] = []
        self._prompt_logits: NDArray[np.float32] | None = None
        self._vocab_size = config.vocab_size
        self._begun = set(request.progress)

    def rows(self, turn: Turn) -> list[Row]:
        """The rows of logits that a complete turn samples from, in their packed order."""
        if not self.job.request.options.max_tokens:
            return []
        return [
            Row(self.rules, branch, chunk.sequence, chunk.draft[:accepted])
            for branch, chunk in zip(self.decoder.branches(), turn.chunks, strict=True)
            for accepted in range(len(chunk.draft) + 1)
        ]

    def next_token(self, position: int) -> int:
        """The prompt token that a position predicts. The last position's score is not kept."""
        return self.job.sequences[0].tokens[min(position + 1, self.job.prompt_end - 1)]

    def report(self, position: int, score: TokenScore, logits: NDArray[np.float32] | None) -> bool:
        """Keep what was asked of a prompt position. False if its logits were not finite."""
        job, request = self.job, self.job.request
        index = position - job.offset
        if request.score_from is not None and request.score_from <= index + 1 < len(request.prompt):
            self._prompt_scores.append(score)
        if logits is not None:
            if self._prompt_logits is None:
                self._prompt_logits = np.empty((len(request.prompt), len(logits)), np.float32)
            self._prompt_logits[index] = logits
        job.unreported = job.unreported[1:]
        return math.isfinite(score.logprob)

    def events(self) -> list[Event]:
        events, request = self.decoder.events(), self.job.request
        for event in events:
            if request.score_from is not None and event.index not in self._begun:
                event.prompt_scores = self._prompt_scores
            self._begun.add(event.index)
            if event.finish_reason:
                event.cached_tokens = self.job.cached_tokens or 0
                event.first_token_seconds = self.first_token_seconds
                event.prompt_logits = self._prompt_logits
                if request.return_logits and event.logits is None:
                    event.logits = np.empty((0, self._vocab_size), np.float32)
        return events
