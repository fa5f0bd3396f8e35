"""Changes to single logits that depend on a sequence's text: biases, penalties and bans."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from serve_app.engine.job import Job
from serve_app.engine.sequence import Sequence
from serve_app.engine.tokenizer import Tokenizer

Entry = tuple[int, int, float]
"""A row, a token and an amount."""


class Rules:
    """What a job's options say about its logits."""

    def __init__(self, job: Job, tokenizer: Tokenizer, eos_token_id: int) -> None:
        self.job = job
        self.options = options = job.request.options
        self.eos_token_id = eos_token_id
        # A word is spelt with other tokens after a space than at the start of a line.
        spellings = {form for word in options.bad_words for form in (word, " " + word.lstrip(" "))}
        self.bad_words = [ids for ids in map(tokenizer.encode, spellings) if ids]
        self.counts_tokens = bool(options.presence_penalty or options.frequency_penalty)
        self.reads_text = self.counts_tokens or options.repetition_penalty != 1 or bool(spellings)


@dataclass(frozen=True, slots=True)
class Row:
    """One row of logits: the choice of what follows a sequence and part of its draft."""

    rules: Rules
    branch: int
    sequence: Sequence
    draft: list[int]

    @property
    def generated(self) -> int:
        return len(self.sequence.tokens) + len(self.draft) - self.rules.job.prompt_end


def upload(values: Any, like: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    """Host values on the device of `like`, without waiting for it."""
    return torch.tensor(values, dtype=dtype).to(like.device, non_blocking=True)


def penalise(logits: Tensor, rows: list[Row]) -> None:
    """In place and in transformers' order: bias, then repetition, then the rest."""
    biases: list[Entry] = []
    repeats: list[Entry] = []
    shifts: list[Entry] = []
    for index, row in enumerate(rows):
        rules, options = row.rules, row.rules.options
        biases += [(index, token, bias) for token, bias in (options.logit_bias or {}).items()]
        if row.generated < options.min_tokens:
            shifts.append((index, rules.eos_token_id, -torch.inf))
        if rules.reads_text:
            text = row.sequence.tokens[rules.job.offset :] + row.draft
            if options.repetition_penalty != 1:
                repeats += [(index, token, options.repetition_penalty) for token in set(text)]
            shifts += [(index, token, shift) for token, shift in _shifts(rules, text)]
    flat = logits.view(-1)
    if biases:
        flat.index_add_(0, *_sparse(biases, logits))
    if repeats:
        where, penalty = _sparse(repeats, logits)
        seen = flat[where]
        flat[where] = torch.where(seen < 0, seen * penalty, seen / penalty)
    if shifts:
        flat.index_add_(0, *_sparse(shifts, logits))


def _shifts(rules: Rules, text: list[int]) -> list[tuple[int, float]]:
    options = rules.options
    counts = Counter(text[len(rules.job.request.prompt) :] if rules.counts_tokens else ())
    shifts = [
        (token, -options.presence_penalty - options.frequency_penalty * count)
        for token, count in counts.items()
    ]
    for *lead, last in rules.bad_words:
        if not lead or text[-len(lead) :] == lead:
            shifts.append((last, -torch.inf))
    return shifts


def _sparse(entries: list[Entry], logits: Tensor) -> tuple[Tensor, Tensor]:
    width = logits.shape[1]
    where = [row * width + token for row, token, _ in entries]
    return upload(where, logits), upload([entry[2] for entry in entries], logits, torch.float32)
