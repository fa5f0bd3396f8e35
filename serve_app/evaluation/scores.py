"""Scores texts with one model at a time, and compares each model with the first."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serve_app.engine.engine import Engine
from serve_app.errors import GenerationError
from serve_app.protocol.messages import Output, Request
from serve_app.protocol.options import Options
from serve_app.protocol.perplexity import Estimate, PerplexityMeter
from serve_app.protocol.scoring import scoring_requests

_TOKENS_AT_ONCE = 32768
_TOKENS_AT_ONCE_WITH_LOGITS = 1024
_ROWS_AT_ONCE = 256


class Text(NamedTuple):
    tokens: list[int]
    context: list[int]
    """Tokens that come first and are not scored. If there are none, the text starts a document."""


class Scores(NamedTuple):
    """One model's log-probability and top token at each position, in an array for each text."""

    logprobs: list[NDArray[np.float64]]
    top_tokens: list[NDArray[np.int64]]


@dataclass(frozen=True)
class Quality:
    perplexity: Estimate
    tokens: int
    # These compare the model with the first model, for which they are None.
    perplexity_ratio: Estimate | None = None
    kl: float | None = None
    kl_tokens: int | None = None
    top_token_agreement: float | None = None


def run_in_order(engine: Engine, requests: Sequence[Request]) -> Iterator[Output]:
    """Run the requests, and yield the single output of each in their order.

    Only a limited number of tokens run at once, so that the waiting outputs fit in memory.
    """
    start = 0
    while start < len(requests):
        with_logits = requests[start].return_logits
        room = _TOKENS_AT_ONCE_WITH_LOGITS if with_logits else _TOKENS_AT_ONCE
        end = start
        while end < len(requests) and room > 0 and requests[end].return_logits == with_logits:
            engine.add(requests[end])
            room -= len(requests[end].prompt)
            end += 1
        outputs: dict[str, Output] = {}
        for request in requests[start:end]:
            while request.id not in outputs:
                outputs |= {output.request_id: output for output in engine.step()}
            if error := outputs[request.id].error:
                raise GenerationError(error)
            yield outputs.pop(request.id)
        start = end


class Comparison:
    """Scores the same texts with several models in turn, and compares each with the first.

    The first model's logits are stored on disk, so that it need not stay loaded. They take 200 kB a
    token, so the KL divergence covers only the first `kl_tokens` tokens.
    """

    def __init__(self, texts: Sequence[Text], kl_tokens: int) -> None:
        self.texts = texts
        self.tokens = sum(len(text.tokens) for text in texts)
        self._kl_tokens = min(kl_tokens, self.tokens)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self._vocab_size = 0
        self._first: Scores | None = None
        self.latest = Scores([], [])
        self._kl_total = 0.0
        self._compared = 0

    def close(self) -> None:
        self._file.close()

    def add_engine(
        self, engine: Engine, options: Options, progress: Callable[[int], object] = int
    ) -> Quality:
        """Score the texts with an engine. `progress` is called with each count of scored tokens."""
        windows = [
            scoring_requests(engine.processor, text.tokens, text.context, options)
            for text in self.texts
        ]
        requests = []
        position = 0
        for request in (request for own in windows for request in own):
            requests.append(replace(request, return_logits=position < self._kl_tokens))
            position += len(request.prompt) + 1 - (request.score_from or 0)
        logprobs: list[float] = []
        top_tokens: list[int] = []
        for request, output in zip(requests, run_in_order(engine, requests), strict=True):
            scores = output.prompt_scores or []
            logprobs += [score.logprob for score in scores]
            top_tokens += [score.top[0][0] for score in scores]
            if output.prompt_logits is not None:
                first = (request.score_from or 1) - 1
                self._take(torch.from_numpy(output.prompt_logits[first:]))
            progress(len(scores))
        ends = np.cumsum([len(text.tokens) for text in self.texts])[:-1]
        return self._finish(
            Scores(np.split(np.array(logprobs), ends), np.split(np.array(top_tokens), ends))
        )

    def add_logits(self, logits: Iterator[Tensor]) -> Quality:
        """Score the texts from logits: for each text, a row that predicts each of its tokens."""
        scores = Scores([], [])
        for text, rows in zip(self.texts, logits, strict=True):
            own = rows.log_softmax(1).gather(1, torch.tensor(text.tokens)[:, None])[:, 0]
            scores.logprobs.append(own.double().numpy())
            scores.top_tokens.append(rows.argmax(1).numpy())
            self._take(rows)
        return self._finish(scores)

    def _take(self, logits: Tensor) -> None:
        """Store logits if they are the first model's, or else add their KL divergence from those.

        `logits` has a row for each of the next positions. Rows beyond `kl_tokens` are ignored.
        """
        logits = logits[: self._kl_tokens - self._compared]
        self._compared += len(logits)
        if self._first is None:
            self._vocab_size = logits.shape[1]
            self._file.write(logits.contiguous().numpy().data)
            return
        # A fine-tune's vocabulary may be padded to another size.
        shared = min(self._vocab_size, logits.shape[1])
        for rows in logits.split(_ROWS_AT_ONCE):
            stored = np.empty((len(rows), self._vocab_size), np.float32)
            self._file.readinto(stored.data)
            first = torch.from_numpy(stored)[:, :shared].double().log_softmax(1)
            own = rows[:, :shared].double().log_softmax(1)
            self._kl_total += float((first.exp() * (first - own)).sum())

    def _finish(self, scores: Scores) -> Quality:
        """Return the quality of the model that was just scored, and reset for the next model."""
        meter = PerplexityMeter()
        for logprobs in scores.logprobs:
            meter.add(logprobs.tolist())
        quality = Quality(meter.estimate(), self.tokens)
        if self._first is None:
            self._first = scores
        else:
            change = PerplexityMeter()
            for own, first in zip(scores.logprobs, self._first.logprobs, strict=True):
                change.add((own - first).tolist())
            agrees = np.concatenate(scores.top_tokens) == np.concatenate(self._first.top_tokens)
            quality = replace(
                quality,
                perplexity_ratio=change.estimate(),
                kl=self._kl_total / self._compared if self._compared else None,
                kl_tokens=self._compared,
                top_token_agreement=float(agrees.mean()),
            )
        self.latest = scores
        self._file.seek(0)
        self._kl_total = 0.0
        self._compared = 0
        return quality
