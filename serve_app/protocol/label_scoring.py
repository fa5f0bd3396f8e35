"""Chooses among labels by scoring each whole label after the prompt.

The chosen label therefore always agrees with the probabilities that are reported beside it.
"""

import math
import random
from dataclasses import replace
from typing import Any

from serve_app.errors import RequestError
from serve_app.protocol.constraints.labels import spaced, wants_space, without_final_space
from serve_app.protocol.input_processor import InputProcessor, Prompt
from serve_app.protocol.interventions import InterventionChecker, placed
from serve_app.protocol.messages import Output, Request
from serve_app.protocol.options import FILTER_OPTIONS, Options, default_of

MAX_LABELS = 256

_NEED_GENERATING = (
    "logit_bias",
    "bad_words",
    "allowed_token_ids",
    "response_format",
    "structured_outputs",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "no_repeat_ngram_size",
)
"""Options that would change the chosen label, but that act only on generated tokens."""
_TRUNCATIONS = (*FILTER_OPTIONS, "best_of")
"""Further such options, which matter only when the label is sampled."""


def check_label_options(options: Options) -> None:
    """Raise RequestError if an option is set that scoring the labels cannot honour."""
    names = _NEED_GENERATING if options.greedy else (*_NEED_GENERATING, *_TRUNCATIONS)
    for name in names:
        if getattr(options, name) != default_of(name):
            raise RequestError(name, "does not apply to --choice, which scores each label whole")


class Labels:
    """Makes the requests that score a set of labels after any prompt, and reads their outputs."""

    def __init__(self, processor: InputProcessor, labels: tuple[str, ...]) -> None:
        self._processor = processor
        self._labels = labels
        self._spellings = {
            has_space: [
                processor.tokens(spaced(label) if has_space else label, "choice")
                for label in labels
            ]
            for has_space in (False, True)
        }
        """The labels' tokens, as they are written and with a space before them."""

    def requests(self, prompt: Prompt, options: Options) -> list[Request]:
        """Return a request for each set of labels that differ only in their last token.

        One-token labels thus take one request. Each request's `score_from` is the prompt's length.
        """
        check_label_options(options)
        processor = self._processor
        prompt = without_final_space(prompt)
        if keep := options.truncate_prompt_tokens:
            tokens = processor.last_tokens(prompt, keep)
        else:
            tokens = processor.tokens(prompt, limit=processor.room(options))
        spellings = self._spellings[wants_space(tokens, processor.tokenizer)]
        tokens = tokens or [processor.info.config.eos_token_id]
        changes = InterventionChecker(processor.info).changes(options.interventions)
        changes = placed(changes, len(tokens))
        answers: dict[tuple[int, ...], dict[int, None]] = {}
        for *stem, last in spellings:
            answers.setdefault(tuple(stem), {})[last] = None
        scoring = options.for_reading().but(max_tokens=0, logprobs=0, seed=0, interventions=None)
        make = processor.maker(scoring, score_from=len(tokens))
        return [
            replace(make([*tokens, *stem]), answers=tuple(lasts), changes=changes)
            for stem, lasts in answers.items()
        ]

    def records(
        self, requests: list[Request], outputs: list[Output], options: Options
    ) -> list[dict[str, Any]]:
        """Return a result record for each of the `n` choices, given each request's output.

        A choice is the likeliest label, or above temperature 0 a sampled label.
        """
        found = {}
        for request, output in zip(requests, outputs, strict=True):
            stem = request.prompt[request.score_from :]
            scores = [score.logprob for score in output.prompt_scores or ()]
            for last, logprob in zip(request.answers, scores[len(stem) :], strict=True):
                found[(*stem, last)] = math.fsum([*scores[: len(stem)], logprob])
        spellings = next(
            own for own in self._spellings.values() if set(map(tuple, own)) == found.keys()
        )
        shares = _shares(spellings, [found[tuple(spelling)] for spelling in spellings])
        picks = [shares.index(max(shares))] * options.n
        if not options.greedy:
            weights = [(share / max(shares)) ** (1 / options.temperature) for share in shares]
            picks = random.Random(options.seed).choices(range(len(shares)), weights, k=options.n)
        return [
            {
                "choice": number,
                "text": self._labels[pick],
                "token_ids": list(spellings[pick]),
                "finish_reason": "stop",
                "completion_tokens": len(spellings[pick]),
                "probability": shares[pick],
                "probabilities": dict(zip(self._labels, shares, strict=True)),
            }
            for number, pick in enumerate(picks)
        ]


def _shares(spellings: list[list[int]], logprobs: list[float]) -> list[float]:
    """Return each label's probability, normalised so that they sum to 1.

    A label that is a prefix of another, as `yes` is of `yes, but`, has the longer label's
    probability subtracted from its own.
    """
    own = [math.exp(logprob - max(logprobs)) for logprob in logprobs]
    longest_first = sorted(range(len(own)), key=lambda label: -len(spellings[label]))
    for place, label in enumerate(longest_first):
        start = spellings[label]
        longer = (own[n] for n in longest_first[:place] if spellings[n][: len(start)] == start)
        own[label] = max(own[label] - sum(longer), 0)
    return [weight / sum(own) for weight in own]
