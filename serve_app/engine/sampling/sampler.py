"""Logits to tokens, for a whole step at once on the model's device, with one synchronisation."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serve_app.engine.decoding.picks import Candidate, Pick
from serve_app.engine.sampling.filters import filter_logits
from serve_app.engine.sampling.noise import gumbel_noise
from serve_app.engine.sampling.penalties import LogitRow, penalise
from serve_app.engine.sampling.transfer import fetch, upload
from serve_app.protocol.messages import TokenScore


class Sampler:
    def __init__(self, padding_rows: list[int], eos_token_id: int) -> None:
        self._eos_token_id = eos_token_id
        self._padding_rows = torch.tensor(padding_rows, dtype=torch.int64)

    def pick(self, logits: Tensor, rows: list[LogitRow]) -> list[Pick]:
        """Overwrites `logits`."""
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
        self._padding_rows = self._padding_rows.to(logits.device)
        logits.index_fill_(1, self._padding_rows, -torch.inf)
        penalise(logits, rows, self._eos_token_id)
        _add_chance(logits, rows)

        merits, tokens = logits.max(1, keepdim=True)
        if beams:
            width = min(2 * max(o.num_beams for o in options), logits.shape[1])
            # The first column stays as it is, since `topk` may break ties another way.
            others = logits.scatter_(1, tokens, -torch.inf).topk(width - 1)
            merits = torch.cat([merits, others.values], dim=1)
            tokens = torch.cat([tokens, others.indices], dim=1)
        chosen = merits if logprobs is None else logprobs.gather(1, tokens)
        most = max(o.logprobs or 0 for o in options)
        top = (merits[:, :0], tokens[:, :0]) if logprobs is None else logprobs.topk(most)
        picks = []
        for o, original, row in zip(
            options, originals, fetch(finite, tokens, merits, chosen, *top), strict=True
        ):
            alternatives = _alternatives(row[4], row[5], o.logprobs)
            candidates = [
                Candidate(TokenScore(int(token), logprob, alternatives), merit)
                for token, merit, logprob in zip(*row[1:4], strict=True)
            ]
            picks.append(Pick(candidates, bool(row[0][0]), original))
        return picks


def copy_rows(logits: Tensor, wanted: list[bool]) -> list[NDArray[np.float32] | None]:
    """Each wanted row in host memory of its own."""
    host = logits.cpu().numpy() if any(wanted) else np.empty(0, np.float32)
    return [host[row].copy() if keep else None for row, keep in enumerate(wanted)]


def score_tokens(logits: Tensor, targets: list[int], counts: list[int]) -> list[TokenScore]:
    """Each row's log-probability of its target, with its `counts[row]` likeliest tokens."""
    logprobs = logits.log_softmax(1)
    chosen = logprobs.gather(1, upload(targets, logits)[:, None])
    fetched = fetch(chosen, *logprobs.topk(max(counts)))
    return [
        TokenScore(target, logprob[0], _alternatives(values, tokens, count))
        for target, count, (logprob, values, tokens) in zip(targets, counts, fetched, strict=True)
    ]


def _add_chance(logits: Tensor, rows: list[LogitRow]) -> None:
    random = {
        index: row
        for index, row in enumerate(rows)
        if not row.generation.options.greedy and row.generation.options.num_beams == 1
    }
    if random:
        index = upload(list(random), logits)
        filtered = filter_logits(logits[index], [row.generation.options for row in random.values()])
        draws = [
            (row.generation.options.seed or 0, row.branch, row.generated) for row in random.values()
        ]
        logits[index] = filtered.add_(gumbel_noise(draws, filtered))


def _alternatives(
    logprobs: list[float], tokens: list[float], count: int | None
) -> tuple[tuple[int, float], ...]:
    return tuple(zip(map(int, tokens), logprobs[: count or 0], strict=False))
