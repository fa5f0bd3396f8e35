"""Each row's token from its penalised logits: in plain torch, or in a kernel checked by that."""

import logging
import math

import torch
from torch import Tensor

from serve_app.engine.sampling.filters import filter_logits, kept_by_top_k
from serve_app.engine.sampling.transfer import upload
from serve_app.model.executor import Draw
from serve_app.model.noise import gumbel_noise, noise_keys
from serve_app.protocol.options import Options

logger = logging.getLogger(__name__)

_UNSHAPED = (0.0, 0.0, -math.inf, -math.inf)
_CHECKED: list[dict[str, float]] = [
    {"temperature": 0},
    {},
    {"top_p": 0.5},
    {"temperature": 1.5, "top_k": 9, "top_p": 0.8},
]


def choose_plainly(
    logits: Tensor, options: list[Options], random: list[int], keys: Tensor | None
) -> Tensor:
    """[rows, 1]. `keys` is on the host, if any rows are `random`. Those may be overwritten."""
    if keys is not None and len(random) == len(options):
        logits = _with_noise(logits, options, keys)
    elif keys is not None:
        index = upload(random, logits)
        logits[index] = _with_noise(logits[index], [options[row] for row in random], keys[random])
    return _best(logits)


def _best(logits: Tensor) -> Tensor:
    if logits.is_cpu:  # numpy does it with vector instructions.
        return torch.from_numpy(logits.numpy().argmax(1, keepdims=True))
    return logits.max(1, keepdim=True).indices


def _with_noise(logits: Tensor, options: list[Options], keys: Tensor) -> Tensor:
    noise = gumbel_noise(upload(keys, logits, torch.int32), logits)
    return filter_logits(logits, options).add_(noise)


def choose_in_kernel(
    draw: Draw, logits: Tensor, options: list[Options], random: list[int], keys: Tensor | None
) -> Tensor:
    """As `choose_plainly`. Only typical_p, which is no threshold, still needs its sort."""
    if keys is None:
        return _best(logits)
    shaping, ks = [_UNSHAPED] * len(options), [0] * len(options)
    for row in random:
        own = options[row]
        if own.typical_p == 1:
            share = math.log(own.min_p) if own.min_p else -math.inf
            shaping[row] = (own.temperature, 1 - own.top_p, share, -math.inf)
            ks[row] = kept_by_top_k(own, logits.shape[1])
        else:
            shaping[row] = (1, *_UNSHAPED[1:])
    if typical := [row for row in random if options[row].typical_p < 1]:
        index = upload(typical, logits)
        logits[index] = filter_logits(logits[index], [options[row] for row in typical])
    placed = upload(shaping, logits, torch.float32)
    if any(ks):
        kept = upload(ks, logits)[:, None]
        lowest = logits.topk(max(ks)).values.gather(1, (kept - 1).clamp_(min=0))
        placed[:, 3:] = lowest.masked_fill_(kept == 0, -math.inf)
    return draw(logits, placed, upload(keys, logits, torch.int32))


def checked(draw: Draw, like: Tensor) -> Draw | None:
    """The kernel, if it picks what plain torch does from logits as wide as `like`."""
    options = [Options.of(given) for given in _CHECKED * 2]
    random = [row for row, own in enumerate(options) if not own.greedy]
    keys = noise_keys((0, row, 0) for row in range(len(options)))
    logits = 2 * torch.randn(
        len(options), like.shape[1], generator=torch.Generator().manual_seed(0)
    )
    try:
        found = choose_in_kernel(
            draw, logits.to(like.device, copy=True), options, random, keys
        ).cpu()
        if torch.equal(found, choose_plainly(logits, options, random, keys)):
            return draw
        fault = "it picks other tokens"
    except Exception as error:
        fault = f"{type(error).__name__}: {error}"
    logger.warning("The sampling kernel failed its check (%s); sampling in plain torch", fault)
    return None
