"""Changes to the logits of single tokens: biases, repetition penalties and bans."""

from itertools import chain, islice

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from serve_app.engine.sampling.rows import LogitRow
from serve_app.model.transfer import upload


class LogitEntries:
    """A sparse update of the logits: indices into the flattened tensor, each with an amount."""

    def __init__(self) -> None:
        self.places: list[NDArray[np.int64]] = []
        self.amounts: list[NDArray[np.float32]] = []

    def add(self, start: int, tokens: ArrayLike, amounts: ArrayLike) -> None:
        """Add entries for some tokens of the row that begins at the flat index `start`."""
        self.places.append(np.asarray(tokens, np.int64) + start)
        self.amounts.append(np.full(len(self.places[-1]), amounts, np.float32))

    def placed(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return all the indices and all the amounts, on the device of `like`."""
        places = np.concatenate(self.places)
        amounts = np.concatenate(self.amounts)
        return upload(places, like.device), upload(amounts, like.device)


def penalise(logits: Tensor, rows: list[LogitRow], end_tokens: tuple[int, ...]) -> None:
    """Apply each row's logit biases, penalties and token bans, in place.

    As in transformers, the biases come first, then the repetition penalty, and then the rest.
    """
    biases = LogitEntries()
    repeats = LogitEntries()
    shifts = LogitEntries()
    for row in rows:
        tokens = row.sequence.tokens
        start = row.place * logits.shape[1]
        request = row.state.request
        options = row.state.options
        if request.biases:
            biases.add(start, request.biases.tokens, request.biases.amounts)
        if options.repetition_penalty != 1:
            repeats.add(
                start,
                list({*tokens[request.soft_tokens :], *row.draft}),
                options.repetition_penalty,
            )
        if options.min_tokens and row.generated < options.min_tokens:
            shifts.add(start, end_tokens + options.stop_token_ids, -np.inf)
        if options.presence_penalty or options.frequency_penalty:
            seen, times = np.unique(row.output, return_counts=True)
            shifts.add(start, seen, -options.presence_penalty - options.frequency_penalty * times)
        if size := options.no_repeat_ngram_size:
            seen_so_far = tokens[request.soft_tokens :] + row.draft
            shifts.add(start, _ngram_endings(seen_so_far, size), -np.inf)
        if request.bad_words:
            text = islice(reversed(tokens), len(tokens) - request.soft_tokens)
            for banned in request.bad_words.banned_after(chain(reversed(row.draft), text)):
                shifts.add(start, banned, -np.inf)
    if rows:
        _apply(logits.view(-1), biases, repeats, shifts)


def penalise_repeats(flat: Tensor, repeats: LogitEntries) -> None:
    """Apply the repetition penalty in place, to the entries of the flattened logits in `repeats`.

    A positive logit is divided by its penalty, and a negative logit is multiplied by it.
    """
    where, penalty = repeats.placed(flat)
    seen = flat[where]
    flat[where] = torch.where(seen < 0, seen * penalty, seen / penalty)


def recent_repeats(
    row: LogitRow, penalty: float, reach: int, slope: float
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return the distinct ids in a sequence's last `reach` tokens, and their repetition penalties.

    A `reach` of 0 means all tokens. With a `slope`, the penalty fades from its full value for the
    newest token to none for the oldest, as in KoboldAI.
    """
    text = row.sequence.tokens[row.state.request.soft_tokens :] + row.draft
    tokens, ages = np.unique(text[-reach:][::-1], return_index=True)
    shares = np.ones(len(tokens))
    if reach > 1 and slope:
        x = 1 - 2 * ages / (reach - 1)
        shares = (slope * x / (1 + abs(x) * (slope - 1)) + 1) / 2
    return tokens, 1 + (penalty - 1) * shares


def _ngram_endings(tokens: list[int], size: int) -> NDArray[np.int64]:
    """Return the tokens that would repeat an n-gram of `size` tokens, if they came next."""
    if len(tokens) < size:
        return np.zeros(0, np.int64)
    text = np.array(tokens, np.int64)
    ngrams = sliding_window_view(text, size)
    start = text[len(text) - size + 1 :]
    endings: NDArray[np.int64] = ngrams[(ngrams[:, :-1] == start).all(1), -1]
    return endings


def _apply(flat: Tensor, biases: LogitEntries, repeats: LogitEntries, shifts: LogitEntries) -> None:
    if biases.places:
        flat.index_add_(0, *biases.placed(flat))
    if repeats.places:
        penalise_repeats(flat, repeats)
    if shifts.places:
        flat.index_add_(0, *shifts.placed(flat))
