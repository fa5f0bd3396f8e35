"""Logits to tokens, for a whole step at once on the model's device, with one transfer back."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serve_app.engine.decoding.picks import Candidate, Pick
from serve_app.engine.sampling import choosing
from serve_app.engine.sampling.penalties import LogitRow, penalise
from serve_app.engine.sampling.transfer import Columns, fetch, upload
from serve_app.model.executor import Executor
from serve_app.model.noise import noise_keys
from serve_app.protocol.messages import TokenScore
from serve_app.protocol.options import Options

KeptLogits = NDArray[np.float32] | None


class Sampler:
    def __init__(self, executor: Executor, padding_rows: list[int], eos_token_id: int) -> None:
        self._executor, self._eos_token_id = executor, eos_token_id
        self._padding_rows = torch.tensor(padding_rows, dtype=torch.int64)
        self._choose = choosing.choose_plainly
        self._unchecked = executor.draw
        self.in_kernel = False

    def launch(
        self, logits: Tensor, rows: list[LogitRow]
    ) -> tuple[Tensor, Callable[[], list[Pick]]]:
        """Each row's token on the device, and what waits for the picks. Overwrites `logits`."""
        self._settle(logits)
        options = [row.generation.options for row in rows]
        originals = copy_rows(logits, [row.generation.request.return_logits for row in rows])
        logits = logits.contiguous()
        finite = logits.sum(1, keepdim=True).isfinite()
        scored = any(o.logprobs is not None or o.ranked for o in options)
        logprobs = logits.log_softmax(1) if scored else None
        beams = [index for index, o in enumerate(options) if o.num_beams > 1]
        if beams and logprobs is not None:
            index = upload(beams, logits)
            logits[index] = logprobs[index]
        logits.index_fill_(1, self._padding_rows, -torch.inf)
        penalise(logits, rows, self._eos_token_id)

        draws = ((row.generation.options.seed or 0, row.branch, row.generated) for row in rows)
        keys = noise_keys(draws) if any(map(choosing.is_random, options)) else None
        tokens = first = self._choose(logits, options, keys)
        merits = logits.gather(1, tokens)
        if beams:
            width = min(2 * max(o.num_beams for o in options), logits.shape[1])
            # The first column stays as it is, since `topk` may break ties another way.
            others = logits.scatter_(1, tokens, -torch.inf).topk(width - 1)
            merits = torch.cat([merits, others.values], dim=1)
            tokens = torch.cat([tokens, others.indices], dim=1)
        chosen = merits if logprobs is None else logprobs.gather(1, tokens)
        most = max(o.logprobs or 0 for o in options)
        top = (merits[:, :0], tokens[:, :0]) if logprobs is None else logprobs.topk(most)
        wait = fetch(self._executor, finite, tokens, merits, chosen, *top)
        return first[:, 0], lambda: _picks(wait(), options, originals)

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


def _picks(fetched: Columns, options: list[Options], originals: list[KeptLogits]) -> list[Pick]:
    picks = []
    for own, original, row in zip(options, originals, fetched, strict=True):
        finite, tokens, merits, logprobs, top_logprobs, top_tokens = row
        top = _alternatives(top_logprobs, top_tokens, own.logprobs) if own.logprobs else ()
        candidates = [
            Candidate(TokenScore(int(token), logprob, top), merit)
            for token, merit, logprob in zip(tokens, merits, logprobs, strict=True)
        ]
        picks.append(Pick(candidates, bool(finite[0]), original))
    return picks


def _alternatives(
    logprobs: list[float], tokens: list[float], count: int
) -> tuple[tuple[int, float], ...]:
    return tuple(zip(map(int, tokens), logprobs[:count], strict=False))
