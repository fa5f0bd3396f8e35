"""From a row to the engine's requests, and from their events to the row's result."""

import hashlib
import io
from typing import Any

import numpy as np

from serve_app.errors import RequestError
from serve_app.offline.job import Job
from serve_app.offline.results import Record, Result, failure
from serve_app.offline.rows import Row
from serve_app.offline.settings import SCORING_OPTIONS
from serve_app.protocol.card import ModelCard
from serve_app.protocol.intake import Intake
from serve_app.protocol.messages import Event, Request
from serve_app.protocol.options import Options
from serve_app.protocol.scoring import scoring_requests, total_score

MAX_LOGIT_BYTES = 2**30


def row_seed(job_seed: int | None, index: int) -> int:
    """Hashed, so that jobs with neighbouring seeds share no draws."""
    digest = hashlib.blake2b(f"{job_seed} {index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


class Translator:
    """Safe to call from any thread."""

    def __init__(self, job: Job, card: ModelCard) -> None:
        """Raises RequestError if the job's own options do not suit the model."""
        self.settings = job.settings
        self.config = card.config
        self.intake = Intake(card)
        self.intake.grammar(self.intake.resolve(job.options))
        self.seed = job.options.seed
        limit = job.settings.input_tokens_limit
        self.defaults = dict(job.options.but(truncate_prompt_tokens=limit))

    def requests(self, index: int, row: Row) -> list[Request]:
        """Raises a GptjError if the row cannot be run."""
        given = self.defaults | {"seed": row_seed(self.seed, index)}
        if row.options:
            given |= Options.from_text(row.options)
        prompt = row.prompt
        if row.padded and isinstance(prompt, list):
            prompt = prompt.copy()
            while prompt and prompt[-1] == self.config.eos_token_id:
                prompt.pop()
        if self.settings.score:
            options = Options.of({name: given[name] for name in SCORING_OPTIONS})
            if keep := Options.of(given).truncate_prompt_tokens:
                prompt = self.intake.tokens(prompt)[-keep:]
            return scoring_requests(self.intake, prompt, row.context, options)
        request = self.intake.request(prompt, Options.of(given), return_logits=self.settings.logits)
        if request.return_logits:
            self._check_logits(request)
        return [request]

    def _check_logits(self, request: Request) -> None:
        positions = len(request.prompt) + request.options.n * request.options.max_tokens
        size = positions * self.config.vocab_size * 4
        if size > MAX_LOGIT_BYTES:
            raise RequestError(
                "logits", f"would take {size / 2**30:.1f} GiB; the limit is 1 GiB a row"
            )

    def result(self, index: int, row: Row, requests: list[Request], events: list[Event]) -> Result:
        """`events` are the finishing events of `requests`."""
        for event in events:
            if event.finish_reason == "error":
                return failure(index, row, event.error or "the model failed")
        start = {"index": index, "id": row.id}
        prompt_tokens = sum(len(request.prompt) for request in requests)
        if self.settings.score:
            score = total_score(self.intake, requests, {e.request_id: e for e in events})
            record = {
                "perplexity": score.perplexity,
                "logprob": score.logprob,
                "scored_tokens": len(score.tokens),
                "is_greedy": score.is_greedy,
                "token_logprobs": score.token_logprobs,
            }
            return Result(index, [start | record], prompt_tokens)
        choices = sorted(events, key=lambda event: event.index)
        return Result(
            index,
            [start | _record(requests[0], choice) for choice in choices],
            prompt_tokens,
            sum(len(choice.token_ids) for choice in choices),
            _pack_logits(choices) if self.settings.logits else None,
        )


def _record(request: Request, choice: Event) -> Record:
    record: Record = {
        "choice": choice.index,
        "text": choice.text,
        "token_ids": choice.token_ids,
        "finish_reason": choice.finish_reason,
        "prompt_tokens": len(request.prompt),
        "completion_tokens": len(choice.token_ids),
    }
    if choice.beam_score is not None:
        record["beam_score"] = choice.beam_score
    if request.options.logprobs is not None:
        record["token_logprobs"] = [score.logprob for score in choice.scores]
        record["top_logprobs"] = [
            [{"token_id": token, "logprob": logprob} for token, logprob in score.top]
            for score in choice.scores
        ]
    return record


def _pack_logits(choices: list[Event]) -> bytes:
    arrays: dict[str, Any] = {"prompt_logits": choices[0].prompt_logits}
    for choice in choices:
        arrays[f"generation_logits_{choice.index}".removesuffix("_0")] = choice.logits
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()
