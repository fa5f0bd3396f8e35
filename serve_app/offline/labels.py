"""Chooses among labels by scoring each whole, so that an answer agrees with its probabilities."""

import math
import random

from serve_app.offline.results import Record
from serve_app.offline.settings import SCORING_OPTIONS
from serve_app.protocol.intake import Intake, Prompt
from serve_app.protocol.messages import Event, Request
from serve_app.protocol.options import Options


def label_requests(
    intake: Intake, prompt: Prompt, labels: tuple[str, ...], options: Options
) -> list[Request]:
    """One for each label. The prefix cache lets them share the prompt's computation."""
    # A model reads a space as the start of the next word, so it moves there.
    if isinstance(prompt, str) and not prompt.endswith("  "):
        prompt = prompt.removesuffix(" ")
    keep = options.truncate_prompt_tokens
    tokens = intake.tokens(prompt, limit=None if keep else intake.room(options))[-(keep or 0) :]
    spaced = intake.tokenizer.decode(tokens[-1:])[-1:].strip()
    tokens = tokens or [intake.card.config.eos_token_id]
    scoring = Options.of({name: getattr(options, name) for name in SCORING_OPTIONS})
    make = intake.maker(scoring.but(max_tokens=0, logprobs=0), score_from=len(tokens))
    spellings = (" " + label if spaced and not label[0].isspace() else label for label in labels)
    return [make(tokens + intake.tokens(text, "choice")) for text in spellings]


def label_records(labels: tuple[str, ...], answers: list[Event], options: Options) -> list[Record]:
    """For each of the `n` choices: the likeliest label, or above temperature 0 a drawn one."""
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
    """They sum to 1. `yes` does not get the share of `yes, but`, which it would otherwise hold."""
    own = [math.exp(logprob - max(logprobs)) for logprob in logprobs]
    longest_first = sorted(range(len(own)), key=lambda label: -len(spellings[label]))
    for place, label in enumerate(longest_first):
        start = spellings[label]
        longer = (own[n] for n in longest_first[:place] if spellings[n][: len(start)] == start)
        own[label] = max(own[label] - sum(longer), 0)
    return [weight / sum(own) for weight in own]
