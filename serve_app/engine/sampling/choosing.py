"""Each row's token from its penalised logits: in plain torch, or in a kernel checked by that."""

import logging
import math

import torch
from torch import Tensor

from serve_app.engine.sampling.filters import filter_logits
from serve_app.engine.sampling.transfer import upload
from serve_app.model.executor import Draw
from serve_app.model.noise import gumbel_noise, noise_keys
from serve_app.protocol.options import Options

logger = logging.getLogger(__name__)

_CHECKED: list[dict[str, float]] = [
    {"temperature": 0},
    {},
    {"top_p": 0.5},
    {"temperature": 1.5, "top_k": 9, "top_p": 0.8},
]


def is_random(options: Options) -> bool:
    return not options.greedy and options.num_beams == 1


def choose_plainly(logits: Tensor, options: list[Options], keys: Tensor | None) -> Tensor:
    """[rows, 1]. `keys`, on the host, is None if no row is random. Random rows are overwritten."""
    if keys is not None:
        random = [row for row, own in enumerate(options) if is_random(own)]
        index = upload(random, logits)
        filtered = filter_logits(logits[index], [options[row] for row in random])
        noise = gumbel_noise(upload(keys[random], logits, torch.int32), filtered)
        logits[index] = filtered.add_(noise)
    return logits.max(1, keepdim=True).indices


def choose_in_kernel(
    draw: Draw, logits: Tensor, options: list[Options], keys: Tensor | None
) -> Tensor:
    """As `choose_plainly`. Only typical_p, which is no threshold, still needs its sort."""
    if keys is None:
        return choose_plainly(logits, options, keys)
    if typical := [row for row, o in enumerate(options) if is_random(o) and o.typical_p < 1]:
        index = upload(typical, logits)
        logits[index] = filter_logits(logits[index], [options[row] for row in typical])
        options = [Options() if row in typical else own for row, own in enumerate(options)]
    shaping = upload(list(map(_shaping, options)), logits, torch.float32)
    ks = [o.top_k if is_random(o) and 0 < o.top_k < logits.shape[1] else 0 for o in options]
    if any(ks):
        kept = upload(ks, logits)[:, None]
        lowest = logits.topk(max(ks)).values.gather(1, (kept - 1).clamp_(min=0))
        shaping[:, 3:] = lowest.masked_fill_(kept == 0, -math.inf)
    return draw(logits, shaping, upload(keys, logits, torch.int32))


def _shaping(options: Options) -> tuple[float, float, float, float]:
    share = math.log(options.min_p) if options.min_p else -math.inf
    return options.temperature if is_random(options) else 0, 1 - options.top_p, share, -math.inf


def checked(draw: Draw, like: Tensor) -> Draw | None:
    """The kernel, if it picks what plain torch does from logits as wide as `like`."""
    options = [Options.of(given) for given in _CHECKED * 2]
    keys = noise_keys((0, row, 0) for row in range(len(options)))
    logits = 2 * torch.randn(
        len(options), like.shape[1], generator=torch.Generator().manual_seed(0)
    )
    try:
        found = choose_in_kernel(draw, logits.to(like.device, copy=True), options, keys).cpu()
        if torch.equal(found, choose_plainly(logits, options, keys)):
            return draw
        fault = "it picks other tokens"
    except Exception as error:
        fault = f"{type(error).__name__}: {error}"
    logger.warning("The sampling kernel failed its check (%s); sampling in plain torch", fault)
    return None
