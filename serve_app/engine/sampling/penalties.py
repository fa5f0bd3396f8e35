"""Changes to single logits that depend on a sequence's text: biases, penalties and bans."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from serve_app.engine.generation import Generation
from serve_app.engine.sampling.transfer import upload
from serve_app.engine.scheduling.sequence import Sequence
from serve_app.protocol.options import Options

Entry = tuple[int, int, float]
"""A row, a token and an amount."""


@dataclass(frozen=True, slots=True)
class LogitRow:
    """One row of logits: the choice of what follows a sequence and part of its draft."""

    generation: Generation
    branch: int
    sequence: Sequence
    draft: list[int]

    @property
    def generated(self) -> int:
        return len(self.sequence.tokens) + len(self.draft) - self.generation.prompt_end


def penalise(logits: Tensor, rows: list[LogitRow], eos_token_id: int) -> None:
    """In place and in transformers' order: bias, then repetition, then the rest."""
    biases: list[Entry] = []
    repeats: list[Entry] = []
    shifts: list[Entry] = []
    for index, row in enumerate(rows):
        generation, options = row.generation, row.generation.options
        biases += [(index, token, bias) for token, bias in (options.logit_bias or {}).items()]
        if row.generated < options.min_tokens:
            shifts.append((index, eos_token_id, -torch.inf))
        if options.repetition_penalty != 1 or _counts_tokens(options) or generation.bad_words:
            text = row.sequence.tokens[generation.offset :] + row.draft
            if options.repetition_penalty != 1:
                repeats += [(index, token, options.repetition_penalty) for token in set(text)]
            shifts += [(index, token, shift) for token, shift in _shifts(generation, text)]
    flat = logits.view(-1)
    if biases:
        flat.index_add_(0, *_sparse(biases, logits))
    if repeats:
        where, penalty = _sparse(repeats, logits)
        seen = flat[where]
        flat[where] = torch.where(seen < 0, seen * penalty, seen / penalty)
    if shifts:
        flat.index_add_(0, *_sparse(shifts, logits))


def _counts_tokens(options: Options) -> bool:
    return bool(options.presence_penalty or options.frequency_penalty)


def _shifts(generation: Generation, text: list[int]) -> list[tuple[int, float]]:
    options = generation.options
    counts = Counter(text[len(generation.request.prompt) :] if _counts_tokens(options) else ())
    shifts = [
        (token, -options.presence_penalty - options.frequency_penalty * count)
        for token, count in counts.items()
    ]
    for *lead, last in generation.bad_words:
        if not lead or text[-len(lead) :] == lead:
            shifts.append((last, -torch.inf))
    return shifts


def _sparse(entries: list[Entry], logits: Tensor) -> tuple[Tensor, Tensor]:
    width = logits.shape[1]
    where = [row * width + token for row, token, _ in entries]
    return upload(where, logits), upload([entry[2] for entry in entries], logits, torch.float32)
