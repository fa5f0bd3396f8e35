"""KoboldAI's samplers, each row's in its own order. Rows with one order go together."""

import math
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from serve_app.engine.sampling import filters
from serve_app.engine.sampling.filters import FILTERED_ROWS, Filter, column
from serve_app.engine.sampling.rows import LogitRow
from serve_app.model.transfer import upload
from serve_app.protocol.chain import Chain, Stage

_RANKS_FOR_ZIPF = 100
_Chained = list[tuple[LogitRow, Chain]]


def apply_chains(logits: Tensor, logprobs: Tensor | None, rows: list[LogitRow]) -> None:
    """In place. Their `logprobs` become those of the actual draw, by which mirostat steers."""
    groups: dict[tuple[Stage, ...], _Chained] = defaultdict(list)
    for row in rows:
        if chain := row.state.request.chain:
            groups[tuple(chain.stages)].append((row, chain))
    for order, members in groups.items():
        for start in range(0, len(members), FILTERED_ROWS):
            chained = members[start : start + FILTERED_ROWS]
            index = upload([row.place for row, _ in chained], logits.device)
            shaped = logits[index]
            for stage in order:
                _apply(stage, shaped, chained)
            logits[index] = shaped
            if logprobs is not None:
                logprobs[index] = shaped.log_softmax(1)


def _apply(stage: Stage, logits: Tensor, chained: _Chained) -> None:
    values = [chain.stages[stage] for _, chain in chained]
    if stage == "temperature":
        logits /= column(values, logits)
    elif stage == "rep_pen":
        _penalise_repeats(logits, chained)
    elif stage == "mirostat":
        logits.masked_fill_(_outside_mirostat(logits, chained), -torch.inf)
    else:
        logits.masked_fill_(_FILTERS[stage](logits, values), -torch.inf)


def _penalise_repeats(logits: Tensor, chained: _Chained) -> None:
    """Within the range, the slope eases the penalty from all of it for the newest token to none."""
    places, penalties = [], []
    for index, (row, chain) in enumerate(chained):
        text = row.sequence.tokens[row.state.request.soft_tokens :] + row.draft
        tokens, ages = np.unique(text[-chain.penalty_range :][::-1], return_index=True)
        shares, slope = np.ones(len(tokens)), chain.penalty_slope
        if chain.penalty_range > 1 and slope:
            x = 1 - 2 * ages / (chain.penalty_range - 1)
            shares = (slope * x / (1 + abs(x) * (slope - 1)) + 1) / 2
        places.append(tokens + index * logits.shape[1])
        penalties.append(1 + (chain.stages["rep_pen"] - 1) * shares)
    flat, where = logits.view(-1), upload(np.concatenate(places), logits.device)
    seen, penalty = flat[where], upload(np.concatenate(penalties), logits.device, torch.float32)
    flat[where] = torch.where(seen < 0, seen * penalty, seen / penalty)


def _outside_top_a(logits: Tensor, factors: list[float]) -> Tensor:
    probabilities = logits.softmax(1)
    best = probabilities.amax(1, keepdim=True)
    return probabilities < torch.minimum(column(factors, logits) * best * best, best)


def _outside_tail_free(logits: Tensor, shares: list[float]) -> Tensor:
    descending = filters.ascending(logits).flip(1)
    bends = descending.softmax(1).diff(n=2).abs_().cumsum(1)
    kept = (bends <= column(shares, logits) * bends[:, -1:]).sum(1, keepdim=True)
    return logits < descending.gather(1, kept)


def _outside_mirostat(logits: Tensor, chained: _Chained) -> Tensor:
    limits = [chain.most_surprise(row.generated, row.logprob) for row, chain in chained]
    nats, size = column(limits, logits) * math.log(2), logits.shape[1]
    descending = filters.ascending(logits).flip(1)
    # Version 2 drops what would surprise more than the limit.
    kept = (descending.log_softmax(1) >= -nats).sum(1, keepdim=True)
    # Version 1 fits Zipf's law to the best ranks, and works out how many give that surprise.
    drops = -descending[:, :_RANKS_FOR_ZIPF].diff()
    steps = torch.arange(1, drops.shape[1] + 2, device=logits.device).log().diff()
    exponent = (drops * steps).sum(1, keepdim=True) / steps.square().sum()
    count = ((exponent - 1) * nats.exp() / (1 - size ** (1 - exponent))) ** (1 / exponent)
    versions = column([chain.stages["mirostat"] for _, chain in chained], logits)
    kept = torch.where(versions == 1, count.nan_to_num(size).clamp_(max=size).long(), kept)
    return logits < descending.gather(1, (kept - 1).clamp_(min=0))


_FILTERS: dict[Stage, Filter] = {
    "top_k": filters.outside_top_k,
    "top_a": _outside_top_a,
    "top_p": filters.outside_top_p,
    "min_p": filters.outside_min_p,
    "tfs": _outside_tail_free,
    "typical": filters.outside_typical,
}
