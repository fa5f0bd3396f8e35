"""Temperature and truncation of the distribution, in transformers' order, each row its own way."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from serve_app.engine.sampling.transfer import upload
from serve_app.protocol.options import Options


def filter_logits(logits: Tensor, options: list[Options]) -> Tensor:
    """New logits in which every excluded token has -inf, and the best has 0 unless atypical."""
    vocabulary = logits.shape[1]
    logits = logits - logits.amax(1, keepdim=True)
    if any(o.temperature != 1 for o in options):
        logits /= column([o.temperature for o in options], logits)
    _apply(outside_top_k, logits, [kept_by_top_k(o, vocabulary) or None for o in options])
    _apply(outside_top_p, logits, [o.top_p if o.top_p < 1 else None for o in options])
    _apply(outside_min_p, logits, [o.min_p or None for o in options])
    _apply(outside_typical, logits, [o.typical_p if o.typical_p < 1 else None for o in options])
    return logits


def kept_by_top_k(options: Options, vocabulary: int) -> int:
    """0 if it keeps all."""
    return options.top_k if 0 < options.top_k < vocabulary else 0


def _apply(
    excluded: Callable[[Tensor, list[float]], Tensor], logits: Tensor, values: list[float | None]
) -> None:
    if rows := [row for row, value in enumerate(values) if value is not None]:
        index = upload(rows, logits)
        chosen = logits[index]
        mask = excluded(chosen, [value for value in values if value is not None])
        logits[index] = chosen.masked_fill_(mask, -torch.inf)


def column(values: list[float], like: Tensor) -> Tensor:
    return upload(values, like, torch.float32)[:, None]


def outside_top_k(logits: Tensor, ks: list[float]) -> Tensor:
    best = logits.topk(int(max(ks))).values
    return logits < best.gather(1, upload(ks, logits)[:, None] - 1)


def ascending(logits: Tensor) -> Tensor:
    # numpy sorts with vector instructions, many times faster than torch does on a CPU.
    return torch.from_numpy(np.sort(logits.numpy())) if logits.is_cpu else logits.sort().values


def outside_top_p(logits: Tensor, masses: list[float]) -> Tensor:
    ranked, tails = ascending(logits), column([1 - mass for mass in masses], logits)
    dropped = (ranked.softmax(1).cumsum(1) <= tails).sum(1, keepdim=True)
    return logits < ranked.gather(1, dropped.clamp_(max=logits.shape[1] - 1))


def outside_min_p(logits: Tensor, shares: list[float]) -> Tensor:
    return logits - logits.amax(1, keepdim=True) < column(shares, logits).log()


def outside_typical(logits: Tensor, masses: list[float]) -> Tensor:
    logprobs = logits.log_softmax(1)
    probabilities = logprobs.exp()
    entropy = -(logprobs * probabilities).nansum(1, keepdim=True)
    distance = (logprobs + entropy).abs()
    nearest, order = distance.sort()
    kept = (probabilities.gather(1, order).cumsum(1) < column(masses, logits)).sum(1, keepdim=True)
    return distance > nearest.gather(1, kept.clamp_(max=logits.shape[1] - 1))
