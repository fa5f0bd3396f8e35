"""Applies sampling stages in the order that a KoboldAI request chooses, which is its "chain".

The stages reuse the filters and the repetition penalty of ordinary requests. Mirostat is
implemented here, since only a chain can use it.
"""

import math
from collections import defaultdict

import torch
from torch import Tensor

from serve_app.engine.sampling import filters
from serve_app.engine.sampling.filters import FILTERED_ROWS, FILTERS, column
from serve_app.engine.sampling.penalties import LogitEntries, penalise_repeats, recent_repeats
from serve_app.engine.sampling.rows import LogitRow
from serve_app.model.transfer import upload
from serve_app.protocol.chain import Chain, Stage

_RANKS_FOR_ZIPF = 100
_Chained = list[tuple[LogitRow, Chain]]


def apply_chains(logits: Tensor, logprobs: Tensor | None, rows: list[LogitRow]) -> None:
    """Apply each row's KoboldAI sampling stages to its logits, in the request's order, in place.

    Rows with no such stages are skipped. For the others, `logprobs` is overwritten with the
    distribution after the stages, since mirostat adapts to the sampled tokens' probabilities.
    """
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
    elif stage == "repetition_penalty":
        repeats = LogitEntries()
        for index, (row, chain) in enumerate(chained):
            penalties = recent_repeats(row, values[index], chain.penalty_range, chain.penalty_slope)
            repeats.add(index * logits.shape[1], *penalties)
        penalise_repeats(logits.view(-1), repeats)
    elif stage == "mirostat":
        logits.masked_fill_(_outside_mirostat(logits, chained), -torch.inf)
    else:
        logits.masked_fill_(FILTERS[stage](logits, values), -torch.inf)


def _outside_mirostat(logits: Tensor, chained: _Chained) -> Tensor:
    """Return a mask of the tokens that mirostat excludes, by the version (1 or 2) of each row."""
    limits = [chain.most_surprise(row.generated, row.logprob) for row, chain in chained]
    nats = column(limits, logits) * math.log(2)
    size = logits.shape[1]
    descending = filters.ascending(logits).flip(1)
    # Version 2 drops the tokens whose surprise is above the limit.
    kept = (descending.log_softmax(1) >= -nats).sum(1, keepdim=True)
    # Version 1 fits Zipf's law to the top tokens, and derives the top-k that gives that surprise.
    drops = -descending[:, :_RANKS_FOR_ZIPF].diff()
    steps = torch.arange(1, drops.shape[1] + 2, device=logits.device).log().diff()
    exponent = (drops * steps).sum(1, keepdim=True) / steps.square().sum()
    count = ((exponent - 1) * nats.exp() / (1 - size ** (1 - exponent))) ** (1 / exponent)
    versions = column([chain.stages["mirostat"] for _, chain in chained], logits)
    kept = torch.where(versions == 1, count.nan_to_num(size).clamp_(max=size).long(), kept)
    return logits < descending.gather(1, (kept - 1).clamp_(min=0))
