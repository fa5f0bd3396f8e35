"""The device's half of beam search: it chooses the next beams, so the next step need not wait."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from serve_app.engine.decoding.beams import BeamSearch
from serve_app.engine.decoding.samples import NO_TOKEN, BeamCandidates
from serve_app.model.transfer import download, upload


class BestTokens(NamedTuple):
    """[beams, count]: each beam's likeliest tokens, best first."""

    tokens: Tensor
    penalised: Tensor
    logprobs: Tensor
    """The log-probabilities before penalties."""


class BeamStep:
    """One step of several searches that have the same number of beams."""

    def __init__(self, searches: list[BeamSearch], places: list[int], best: BestTokens) -> None:
        """`places` has the place of each search's first beam."""
        self._places, device = places, best.tokens.device
        width = len(best.tokens) // len(searches)
        # Twice the width, so that enough go on even if every beam's best token ends it.
        count = min(2 * width, best.tokens.shape[1])
        tokens, penalised, logprobs = (own[:, :count].reshape(len(searches), -1) for own in best)

        so_far = np.array([search.scores for search in searches]).repeat(count, axis=1)
        scores, order = (upload(so_far, device) + penalised).sort(descending=True, stable=True)
        scores, order = scores[:, : 2 * width], order[:, : 2 * width]
        tokens, parents = tokens.gather(1, order), order // count
        self._ranked = [
            download(own) for own in (scores, parents, tokens, logprobs.gather(1, order))
        ]

        ends = (tokens[:, :, None] == upload(_end_tokens(searches), device)).any(2)
        going_on = ends.to(torch.uint8).argsort(stable=True)[:, :width]
        self.tokens = tokens.gather(1, going_on).flatten()
        self.parent_offsets = (
            parents.gather(1, going_on) - torch.arange(width, device=device)
        ).flatten()
        """With `tokens`, for each beam: how far from its own place its parent's is."""

    def read(self) -> list[BeamCandidates]:
        """Once the downloads have been waited for."""
        columns = (own.tolist() for own in self._ranked)
        return [BeamCandidates(*own) for own in zip(self._places, *columns, strict=True)]


def _end_tokens(searches: list[BeamSearch]) -> np.ndarray:
    """[searches, 1, tokens], padded."""
    most = max(len(search.end_tokens) for search in searches) or 1
    padded = [(search.end_tokens + [NO_TOKEN] * most)[:most] for search in searches]
    return np.array(padded, np.int64)[:, None]
