"""Translates a row into engine requests, and their outputs into the row's result."""

import hashlib
import io
from contextlib import suppress
from typing import Any

import numpy as np

from serve_app.errors import GptjError, RequestError
from serve_app.offline.answering.results import Record, Result, records_of
from serve_app.offline.job import Job
from serve_app.protocol.chat.prompt import chat_prompt, with_chat_stops
from serve_app.protocol.chat.reply import ReplyText
from serve_app.protocol.input_processor import InputProcessor, Prompt
from serve_app.protocol.internals import (
    Lens,
    LensOptions,
    LensReader,
    StateReader,
    returned_numbers,
)
from serve_app.protocol.interventions import InterventionChecker
from serve_app.protocol.label_scoring import Labels, check_label_options
from serve_app.protocol.messages import Output, Request
from serve_app.protocol.options import Options
from serve_app.protocol.pooling import (
    Classifying,
    Embedding,
    EmbeddingOptions,
    Truncation,
    packed_vector,
)
from serve_app.protocol.scoring import scoring_requests
from serve_app.tables.rows import Row

MAX_ROW_BYTES = 2**30
"""The most that one row's logits, hidden states or lens may take."""


def row_seed(job_seed: int | None, index: int) -> int:
    """Return a row's seed. It is a hash, so that jobs with neighbouring seeds share no samples."""
    digest = hashlib.blake2b(f"{job_seed} {index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


class Translator:
    """Makes each row's requests and result, for one job and model. It is thread-safe."""

    def __init__(self, job: Job, processor: InputProcessor) -> None:
        """Raise RequestError if the job's own options do not suit the model."""
        self.settings = job.settings
        self.config = processor.info.config
        self.processor = processor
        self.processor.grammar(self.processor.resolve(job.options))
        self.processor.adapter(job.options.adapter)
        InterventionChecker(processor.info).changes(job.options.interventions)
        self._asked = job.states_to_read
        self._job_reader = self._reader(job.options)
        if job.settings.choice:
            check_label_options(job.options)
        self._labels = Labels(self.processor, job.settings.choice)
        self._job_pooling = self._pooling(job.options)
        if not (self._job_pooling or job.settings.openai_output or job.settings.hidden_states):
            self.processor.require_lm_head()
        self._seed = job.options.seed
        limit = job.settings.input_tokens_limit
        self.defaults = {name: getattr(job.options, name) for name in job.options.model_fields_set}
        self.defaults["truncate_prompt_tokens"] = limit

    def seed_of(self, index: int) -> int:
        return row_seed(self._seed, index)

    def requests(self, index: int, row: Row) -> list[Request]:
        """Return the requests that answer a row. Raise GptjError if the row cannot be run."""
        processor = self.processor
        options = self.options(index, row)
        if self.settings.score:
            return scoring_requests(processor, self.scored_text(row, options), row.context, options)
        prompt = self._prompt(row, options)
        if reader := self._reader(options):
            return [self._within_limit(reader.request(prompt), self.settings.task)]
        if pooling := self._pooling(options):
            return [pooling.request(prompt)]
        if self.settings.choice:
            return self._labels.requests(prompt, options)
        if row.messages:
            options = with_chat_stops(processor, options).but(skip_special_tokens=True)
        constrained = bool(processor.grammar(options))
        request = processor.request(
            prompt, options, return_logits=self.settings.logits, cut=constrained
        )
        return [self._within_limit(request, "logits")]

    def scored_text(self, row: Row, options: Options) -> Prompt:
        """Return the text that --score scores, after the row's context."""
        prompt = self._prompt(row, options)
        keep = options.truncate_prompt_tokens
        return self.processor.last_tokens(prompt, keep) if keep else prompt

    def describe_states(self) -> dict[str, Any]:
        """Return the layers and the positions that the job reads."""
        assert self._asked
        layers = self._asked.layers or list(range(self.config.layers + 1))
        return {"layers": layers, "positions": self._asked.positions}

    def state_positions(self, index: int, row: Row) -> int:
        """Return how many positions a row takes in the array of states, even if it fails."""
        assert self._asked
        positions = self._asked.positions
        if positions == "all" and not row.error:
            with suppress(GptjError):
                return len(self.requests(index, row)[0].prompt)
        return len(positions) if isinstance(positions, list) else 1

    def _reader(self, options: Options) -> StateReader | LensReader | None:
        if isinstance(self._asked, LensOptions):
            return LensReader(self.processor, self._asked, options)
        return StateReader(self.processor, self._asked, options) if self._asked else None

    def _pooling(self, options: Options) -> Embedding | Classifying | None:
        settings = self.settings
        if settings.embed:
            asked = EmbeddingOptions.of(
                settings.model_dump(include={*EmbeddingOptions.model_fields})
            )
            return Embedding(self.processor, asked, options, Truncation(truncate=settings.truncate))
        if settings.classify:
            return Classifying(self.processor, options, Truncation(truncate=settings.truncate))
        return None

    def options(self, index: int, row: Row) -> Options:
        """Return the job's options, with the row's own and its seed."""
        own = Options.from_text(row.options)
        return Options.of(self.defaults | {"seed": self.seed_of(index)} | own)

    def _prompt(self, row: Row, options: Options) -> Prompt:
        if row.messages:
            chat = self.processor.chat_format(options)
            return chat_prompt(self.processor, chat, row.messages, invite=not self.settings.score)
        prompt = row.prompt
        if row.padded and isinstance(prompt, list):
            prompt = prompt.copy()
            while prompt and prompt[-1] == self.config.eos_token_id:
                prompt.pop()
        return prompt

    def _within_limit(self, request: Request, field: str) -> Request:
        """Return the request, or raise RequestError if the arrays of its result are too large."""
        size = returned_numbers(request, self.config) * 4
        if size > MAX_ROW_BYTES:
            raise RequestError(
                field, f"would take {size / 2**30:.1f} GiB; the limit is 1 GiB a row"
            )
        return request

    def result(
        self, index: int, row: Row, requests: list[Request], outputs: list[Output]
    ) -> Result:
        """Return the result of a row that is not scored, from its requests' successful outputs."""
        task = self.settings.task
        if self.settings.choice:
            answers = {output.request_id: output for output in outputs}
            ordered = [answers[request.id] for request in requests]
            length = requests[0].score_from or 0
            labelled = self._labels.records(requests, ordered, self.options(index, row))
            records = [record | {"prompt_tokens": length} for record in labelled]
            return Result(
                index,
                records_of(index, row, task, records),
                length,
                records[0]["completion_tokens"],
            )
        prompt_tokens = sum(len(request.prompt) for request in requests)
        # A row's own adapter may have its own way to embed.
        if pooling := self._job_pooling and self._pooling(self.options(index, row)):
            record = _pooled_record(pooling, outputs[0]) | {"prompt_tokens": prompt_tokens}
            return Result(index, records_of(index, row, task, [record]), prompt_tokens)
        if self._job_reader:
            read = self._job_reader.result(requests[0], outputs[0])
            if isinstance(read, Lens):
                record, states = _lens_record(read), None
            else:
                record, states = {"token_ids": list(requests[0].prompt)}, read
            records = records_of(index, row, task, [record | {"prompt_tokens": prompt_tokens}])
            return Result(index, records, prompt_tokens, states=states)
        choices = sorted(outputs, key=lambda output: output.index)
        if row.messages:
            chat = self.processor.chat_format(requests[0].options)
            constrained = bool(requests[0].grammar)
            for choice in choices:
                choice.text = ReplyText(chat, constrained=constrained).read(choice.text)
        return Result(
            index,
            records_of(index, row, task, [_record(requests[0], choice) for choice in choices]),
            prompt_tokens,
            sum(len(choice.token_ids) for choice in choices),
            _pack_logits(choices) if self.settings.logits else None,
        )


def _lens_record(lens: Lens) -> Record:
    arrays = {"token_ids": lens.token_ids.tolist(), "logprobs": lens.logprobs.tolist()}
    return {"lens": vars(lens) | arrays}


def _pooled_record(pooling: Embedding | Classifying, output: Output) -> Record:
    if isinstance(pooling, Embedding):
        return {"embedding": packed_vector(pooling.result(output))}
    found = pooling.result(output)
    if found.label is None and len(found.probs) == 1:
        return {"score": found.probs[0]}
    shares = dict(zip(pooling.classifier.labels, found.probs, strict=True))
    best = {"label": found.label, "probability": max(found.probs)} if found.label else {}
    return best | {"probabilities": shares}


def _record(request: Request, choice: Output) -> Record:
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


def _pack_logits(choices: list[Output]) -> bytes:
    arrays: dict[str, Any] = {"prompt_logits": choices[0].prompt_logits}
    for choice in choices:
        arrays[f"generation_logits_{choice.index}".removesuffix("_0")] = choice.logits
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()
