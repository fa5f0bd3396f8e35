"""The device's half of beam search.

The next beams are chosen on the device, so the next step can be launched before the host has read
this step's results.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from serve_app.engine.decoding.beams import BeamSearch
from serve_app.engine.decoding.samples import NO_TOKEN, BeamCandidates
from serve_app.model.transfer import download, upload


class BestTokens(NamedTuple):
    """Each beam's likeliest next tokens, best first, in tensors of shape [beams, count]."""

    tokens: Tensor
    """The new token of each beam that continues."""
    penalised: Tensor
    """The tokens' log-probabilities after penalties."""
    logprobs: Tensor
    """The log-probabilities before penalties, or `penalised` itself if no request wants them."""


class BeamStep:
    """One step of all the beam searches in a batch that have the same number of beams."""

    def __init__(self, searches: list[BeamSearch], places: list[int], best: BestTokens) -> None:
        """Launch the device operations that choose each search's next beams from `best`.

        `places` has the logits row of each search's first beam.
        """
        self._places = places
        device = best.tokens.device
        width = len(best.tokens) // len(searches)
        # Keep twice the width, so that enough beams continue even if each one's best token ends it.
        self._count = count = min(2 * width, best.tokens.shape[1])
        if count < best.tokens.shape[1]:
            best = BestTokens(*(own[:, :count].contiguous() for own in best))
        by_search = (len(searches), width * count)

        so_far = np.array([search.scores for search in searches]).reshape(-1, 1)
        scores, order = (upload(so_far, device) + best.penalised).view(by_search).topk(2 * width)
        tokens = best.tokens.view(by_search).gather(1, order)
        self._ranked = [download(own) for own in (scores, order, tokens)]
        self._logprobs = None
        if best.logprobs is not best.penalised:
            self._logprobs = download(best.logprobs.view(by_search).gather(1, order))

        ends = (tokens.unsqueeze(2) == upload(_end_tokens(searches), device)).any(2)
        going_on = ends.to(torch.uint8).argsort(stable=True)[:, :width]
        self.tokens = tokens.gather(1, going_on).view(-1)
        parents = order.gather(1, going_on) // count
        self.parent_offsets = (parents - _arange(width, device)).view(-1)
        """For each beam that continues, its parent's index minus its own."""

    def read(self) -> list[BeamCandidates]:
        """Return each search's candidates. Call this only after waiting for the device."""
        scores, order, tokens = (own.numpy() for own in self._ranked)
        logprobs = np.zeros_like(scores) if self._logprobs is None else self._logprobs.numpy()
        columns = (own.tolist() for own in (scores, order // self._count, tokens, logprobs))
        return list(map(BeamCandidates, self._places, *columns))


@cache
def _arange(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device)


def _end_tokens(searches: list[BeamSearch]) -> np.ndarray:
    """Return each search's end tokens, padded with NO_TOKEN, in the shape [searches, 1, tokens]."""
    most = max(len(search.end_tokens) for search in searches) or 1
    padded = [(search.end_tokens + [NO_TOKEN] * most)[:most] for search in searches]
    return np.array(padded, np.int64)[:, None]
