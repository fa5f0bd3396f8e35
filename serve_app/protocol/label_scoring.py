"""Chooses among labels by scoring each whole label after the prompt.

The chosen label therefore always agrees with the probabilities that are reported beside it.
"""

import math
import random
from typing import Any

from serve_app.errors import RequestError
from serve_app.protocol.constraints.labels import spaced, wants_space, without_final_space
from serve_app.protocol.input_processor import InputProcessor, Prompt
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


def label_requests(
    processor: InputProcessor, prompt: Prompt, labels: tuple[str, ...], options: Options
) -> list[Request]:
    """Return a scoring request for each label. They share the prompt through the prefix cache."""
    check_label_options(options)
    prompt = without_final_space(prompt)
    if keep := options.truncate_prompt_tokens:
        tokens = processor.last_tokens(prompt, keep)
    else:
        tokens = processor.tokens(prompt, limit=processor.room(options))
    spellings = map(spaced, labels) if wants_space(tokens, processor.tokenizer) else labels
    tokens = tokens or [processor.info.config.eos_token_id]
    scoring = options.for_reading()
    make = processor.maker(scoring.but(max_tokens=0, logprobs=0), score_from=len(tokens))
    return [make(tokens + processor.tokens(text, "choice")) for text in spellings]


def label_records(
    labels: tuple[str, ...], answers: list[Output], options: Options
) -> list[dict[str, Any]]:
    """Return a result record for each of the `n` choices, from the labels' scores.

    `answers` has the output of each label's scoring request.

    A choice is the likeliest label, or above temperature 0 a sampled label.
    """
    spellings = [[score.token for score in answer.prompt_scores or ()] for answer in answers]
    logprobs = [math.fsum(s.logprob for s in answer.prompt_scores or ()) for answer in answers]
    shares = _shares(spellings, logprobs)
    picks = [shares.index(max(shares))] * options.n
    if not options.greedy:
        weights = [(share / max(shares)) ** (1 / options.temperature) for share in shares]
        picks = random.Random(options.seed).choices(range(len(labels)), weights, k=options.n)
    return [
        {
            "choice": number,
            "text": labels[pick],
            "token_ids": spellings[pick],
            "finish_reason": "stop",
            "completion_tokens": len(spellings[pick]),
            "probability": shares[pick],
            "probabilities": dict(zip(labels, shares, strict=True)),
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
