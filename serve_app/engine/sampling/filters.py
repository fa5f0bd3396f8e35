"""Temperature, top-k, top-p and the other logit filters, applied in transformers' order.

Each row of logits has its own value for each filter.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serve_app.engine.sampling.params import Params
from serve_app.model.transfer import upload
from serve_app.protocol.options import FILTER_OPTIONS, default_of

FILTERED_ROWS = 32
"""The number of rows filtered at a time, since a sort takes over ten times its input's memory."""

Filter = Callable[[Tensor, list[float]], Tensor]
"""A function of (logits, each row's value of the option) that says which tokens to exclude.

Filters run in the order of FILTER_OPTIONS. The logits have had their maximum subtracted and been
divided by the temperature. Padding and banned tokens are -inf. Tokens that were excluded earlier
are -inf too, or on a CPU left out, so a token's column need not be its id.
"""


def filter_logits(logits: Tensor, params: Params) -> Tensor:
    """Return new logits with the temperature applied, and -inf for every excluded token.

    Each row is shifted so that its best token's logit is 0, unless `typical_p` excludes it.
    """
    logits = logits - logits.amax(1, keepdim=True)
    if (params["temperature"] != 1).any():
        logits /= column(params["temperature"].tolist(), logits)
    options = {name: params[name] for name in FILTER_OPTIONS}
    options["top_k"] = kept_by_top_k(params, logits.shape[1])
    if logits.is_cpu:
        for place, row in enumerate(logits.numpy()):
            _filter_row(row, {name: values[place].item() for name, values in options.items()})
    else:
        for name, values in options.items():
            _apply(FILTERS[name], logits, values, values != default_of(name))
    return logits


def kept_by_top_k(params: Params, vocabulary: int) -> NDArray[np.int64]:
    """Return each row's `top_k`, or 0 where it would keep the whole vocabulary."""
    return np.where(params["top_k"] < vocabulary, params["top_k"], 0).astype(np.int64)


def _filter_row(row: NDArray[np.float32], options: dict[str, float]) -> None:
    """Filter one row in place. Each filter gets only the tokens that the earlier ones have kept.

    That leaves far less to sort. It suits only a CPU, since counting them would wait for a GPU.
    """
    tokens = np.arange(len(row))
    kept = row
    for name, value in options.items():
        if value != default_of(name):
            (allowed,) = (
                ~FILTERS[name](torch.from_numpy(kept)[None], [value]).numpy()[0]
            ).nonzero()
            tokens, kept = tokens[allowed], kept[allowed]
    if kept is not row:
        row.fill(-np.inf)
        row[tokens] = kept


def _apply(excluded: Filter, logits: Tensor, values: np.ndarray, used: NDArray[np.bool_]) -> None:
    rows = np.flatnonzero(used)
    for start in range(0, len(rows), FILTERED_ROWS):
        some = rows[start : start + FILTERED_ROWS]
        index = upload(some, logits.device)
        chosen = logits[index]
        logits[index] = chosen.masked_fill_(excluded(chosen, values[some].tolist()), -torch.inf)


def column(values: list[float], like: Tensor) -> Tensor:
    """Upload one value for each row as a [rows, 1] float32 tensor, on the device of `like`."""
    return upload(values, like.device, torch.float32)[:, None]


def outside_top_k(logits: Tensor, ks: list[float]) -> Tensor:
    best = logits.topk(int(max(ks))).values
    return logits < best.gather(1, upload(ks, logits.device, torch.int64)[:, None] - 1)


def ascending(logits: Tensor) -> Tensor:
    """Return each row's logits in ascending order."""
    # numpy sorts with vector instructions, many times faster than torch does on a CPU.
    return torch.from_numpy(np.sort(logits.numpy())) if logits.is_cpu else logits.sort().values


def outside_top_p(logits: Tensor, masses: list[float]) -> Tensor:
    ranked = ascending(logits)
    tails = column([1 - mass for mass in masses], logits)
    dropped = (ranked.softmax(1).cumsum(1) <= tails).sum(1, keepdim=True)
    return logits < ranked.gather(1, dropped.clamp_(max=logits.shape[1] - 1))


def outside_min_p(logits: Tensor, shares: list[float]) -> Tensor:
    return logits - logits.amax(1, keepdim=True) < column(shares, logits).log()


def outside_typical(logits: Tensor, masses: list[float]) -> Tensor:
    logprobs = logits.log_softmax(1)
    probabilities = logprobs.exp()
    entropy = -(logprobs * probabilities).nansum(1, keepdim=True)
    distance = (logprobs + entropy).abs()
    order = torch.from_numpy(distance.numpy().argsort()) if logits.is_cpu else distance.argsort()
    kept = (probabilities.gather(1, order).cumsum(1) < column(masses, logits)).sum(1, keepdim=True)
    return distance > distance.gather(1, order.gather(1, kept.clamp_(max=logits.shape[1] - 1)))


def outside_top_a(logits: Tensor, factors: list[float]) -> Tensor:
    probabilities = logits.softmax(1)
    best = probabilities.amax(1, keepdim=True)
    return probabilities < torch.minimum(column(factors, logits) * best * best, best)


def outside_tail_free(logits: Tensor, shares: list[float]) -> Tensor:
    descending = ascending(logits).flip(1)
    bends = descending.softmax(1).diff(n=2).abs_().cumsum(1)
    kept = (bends <= column(shares, logits) * bends[:, -1:]).sum(1, keepdim=True)
    return logits < descending.gather(1, kept)


FILTERS: dict[str, Filter] = {
    "top_k": outside_top_k,
    "top_p": outside_top_p,
    "min_p": outside_min_p,
    "typical_p": outside_typical,
    "top_a": outside_top_a,
    "tfs": outside_tail_free,
}
"""Maps an option to its filter. Only Kobold's routes offer those not in FILTER_OPTIONS."""
