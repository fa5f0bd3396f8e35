"""Logits to tokens, for a whole step at once on the model's device, with one transfer back."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serve_app.engine.decoding.picks import NO_TOKEN, Candidate, Pick
from serve_app.engine.sampling import choosing
from serve_app.engine.sampling.chains import apply_chains
from serve_app.engine.sampling.masks import apply_masks
from serve_app.engine.sampling.penalties import LogitRow, penalise
from serve_app.engine.sampling.transfer import Columns, fetch, upload
from serve_app.model.executor import Executor
from serve_app.model.noise import noise_keys
from serve_app.protocol.messages import TokenScore
from serve_app.protocol.options import Options

KeptLogits = NDArray[np.float32] | None
Picks = list[Pick | None]
"""None for a row whose logits were not finite."""


class Sampler:
    def __init__(
        self, executor: Executor, padding_rows: list[int], end_tokens: tuple[int, ...]
    ) -> None:
        self._executor, self._end_tokens = executor, end_tokens
        self._padding_rows = torch.tensor(padding_rows, dtype=torch.int64)
        self._choose = choosing.choose_plainly
        self._unchecked = executor.draw
        self.in_kernel = False

    def launch(self, logits: Tensor, rows: list[LogitRow]) -> tuple[Tensor, Callable[[], Picks]]:
        """Each row's token on the device, and what waits for the picks. Overwrites `logits`."""
        if self._padding_rows.device != logits.device or self._unchecked:
            self._settle(logits)
        generations = [row.generation for row in rows]
        options = [generation.options for generation in generations]
        originals = copy_rows(logits, [g.request.return_logits for g in generations])
        logits = logits.contiguous()
        total = logits.sum(1, keepdim=True)
        logprobs = logits.log_softmax(1) if any(g.scored for g in generations) else None
        beams = (
            [] if logprobs is None else [row for row, o in enumerate(options) if o.num_beams > 1]
        )
        if beams and logprobs is not None:
            index = upload(beams, logits)
            logits[index] = logprobs[index]
        logits.index_fill_(1, self._padding_rows, -torch.inf)
        penalise(
            logits,
            [(n, row) for n, row in enumerate(rows) if row.generation.penalised],
            self._end_tokens,
        )
        apply_masks(
            logits, masked := [(n, row) for n, row in enumerate(rows) if row.generation.masked]
        )
        apply_chains(logits, logprobs, rows)
        open_rows = logits.amax(1, keepdim=True) > -torch.inf if masked else None

        random = [row for row, generation in enumerate(generations) if generation.random]
        draws = [(row.generation.options.seed or 0, row.branch, row.generated) for row in rows]
        tokens = self._choose(logits, options, random, noise_keys(draws) if random else None)
        told = tokens if open_rows is None else tokens.where(open_rows, NO_TOKEN)
        if logprobs is None:
            wait = fetch(self._executor, total, told)
            return tokens[:, 0], lambda: _bare_picks(wait(), originals)
        merits, ranked = logits.gather(1, tokens), tokens
        if beams:
            width = min(2 * max(o.num_beams for o in options), logits.shape[1])
            # The first column stays as it is, since `topk` may break ties another way.
            others = logits.scatter_(1, tokens, -torch.inf).topk(width - 1)
            merits = torch.cat([merits, others.values], dim=1)
            ranked = torch.cat([tokens, others.indices], dim=1)
        top = logprobs.topk(max(o.logprobs or 0 for o in options))
        told = torch.cat([told, ranked[:, 1:]], dim=1)
        wait = fetch(self._executor, total, told, merits, logprobs.gather(1, ranked), *top)
        return tokens[:, 0], lambda: _scored_picks(wait(), options, originals)

    def score(self, logits: Tensor, targets: list[int], counts: list[int]) -> list[TokenScore]:
        """Each row's log-probability of its target, with its `counts[row]` likeliest tokens."""
        logprobs = logits.log_softmax(1)
        chosen = logprobs.gather(1, upload(targets, logits)[:, None])
        fetched = fetch(self._executor, chosen, *logprobs.topk(max(counts)))()
        return [
            TokenScore(target, logprob[0], _alternatives(values, tokens, count))
            for target, count, (logprob, values, tokens) in zip(
                targets, counts, fetched, strict=True
            )
        ]

    def _settle(self, logits: Tensor) -> None:
        """The first logits, which are the warm-up's, tell the device and the width."""
        self._padding_rows = self._padding_rows.to(logits.device)
        if self._unchecked and (draw := choosing.checked(self._unchecked, logits)):
            self._choose, self.in_kernel = partial(choosing.choose_in_kernel, draw), True
        self._unchecked = None


def copy_rows(logits: Tensor, wanted: list[bool]) -> list[KeptLogits]:
    """Each wanted row in host memory of its own."""
    host = logits.cpu().numpy() if any(wanted) else np.empty(0, np.float32)
    return [host[row].copy() if keep else None for row, keep in enumerate(wanted)]


def _bare_picks(fetched: Columns, originals: list[KeptLogits]) -> Picks:
    return [
        Pick(TokenScore(int(token), 0.0, ()), original) if math.isfinite(total) else None
        for ((total,), (token,)), original in zip(fetched, originals, strict=True)
    ]


def _scored_picks(fetched: Columns, options: list[Options], originals: list[KeptLogits]) -> Picks:
    picks: Picks = []
    for own, original, row in zip(options, originals, fetched, strict=True):
        (total,), tokens, merits, logprobs, top_logprobs, top_tokens = row
        top = _alternatives(top_logprobs, top_tokens, own.logprobs or 0)
        candidates = [
            Candidate(TokenScore(int(token), logprob, top), merit)
            for token, merit, logprob in zip(tokens, merits, logprobs, strict=True)
        ]
        picks.append(
            Pick(candidates[0].score, original, candidates) if math.isfinite(total) else None
        )
    return picks


def _alternatives(
    logprobs: list[float], tokens: list[float], count: int
) -> tuple[tuple[int, float], ...]:
    return tuple(zip(map(int, tokens), logprobs[:count], strict=False))
