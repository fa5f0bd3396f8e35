"""Picks each row's token from its penalised logits, in plain torch or with a sampling kernel."""

import logging
import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from serve_app.engine.sampling.filters import filter_logits, kept_by_top_k
from serve_app.engine.sampling.params import Params, params_of
from serve_app.engine.sampling.rows import set_rows, some_rows
from serve_app.model.noise import gumbel_noise, noise_keys
from serve_app.model.runner import SamplingKernel
from serve_app.model.transfer import upload
from serve_app.protocol.options import Options

logger = logging.getLogger(__name__)

Choose = Callable[[Tensor, Params, Tensor | None], Tensor]
"""A function of (logits, params, noise keys) that returns each row's token, as [rows, 1]."""

_CHECKED: list[dict[str, float]] = [
    {"temperature": 0},
    {},
    {"top_p": 0.5},
    {"temperature": 1.5, "top_k": 9, "top_p": 0.8},
]


def choose_plainly(logits: Tensor, params: Params, keys: Tensor | None) -> Tensor:
    """Sample each row's token in plain torch, and return the tokens as [rows, 1].

    The logits of rows that are not greedy may be overwritten.

    `keys` has each row's key for `gumbel_noise`, on the host, or is None if every row is greedy.
    """
    if keys is not None:
        random = params["random"]
        chosen = some_rows(logits, random)
        noise = gumbel_noise(upload(keys.numpy()[random], logits.device), chosen)
        logits = set_rows(logits, random, filter_logits(chosen, params[random]).add_(noise))
    return _best(logits)


def _best(logits: Tensor) -> Tensor:
    if logits.is_cpu:  # numpy's argmax uses vector instructions.
        return torch.from_numpy(logits.numpy().argmax(1, keepdims=True))
    return logits.max(1, keepdim=True).indices


def choose_in_kernel(
    sample_tokens: SamplingKernel, logits: Tensor, params: Params, keys: Tensor | None
) -> Tensor:
    """Sample each row's token with the back end's kernel. The arguments are as `choose_plainly`'s.

    Rows with a filter that the kernel lacks are filtered in torch first.
    """
    if keys is None:
        return _best(logits)
    prefiltered = params["prefiltered"]
    if prefiltered.any():
        filtered = filter_logits(some_rows(logits, prefiltered), params[prefiltered])
        logits = set_rows(logits, prefiltered, filtered)
    shaping = upload(params["shaping"].copy(), logits.device)
    top_k = np.where(params["random"] & ~prefiltered, kept_by_top_k(params, logits.shape[1]), 0)
    if top_k.any():
        kept = upload(top_k, logits.device)[:, None]
        lowest = logits.topk(int(top_k.max())).values.gather(1, (kept - 1).clamp_(min=0))
        shaping[:, 3:] = lowest.masked_fill_(kept == 0, -math.inf)
    return sample_tokens(logits, shaping, upload(keys, logits.device))


def fastest_choice(sample_tokens: SamplingKernel | None, like: Tensor) -> Choose:
    """Return `choose_in_kernel` if the kernel passes its check, or else `choose_plainly`.

    `like` gives the width and the device of the logits.
    """
    kernel = sample_tokens and checked(sample_tokens, like)
    return partial(choose_in_kernel, kernel) if kernel else choose_plainly


def checked(sample_tokens: SamplingKernel, like: Tensor) -> SamplingKernel | None:
    """Return the kernel if it picks the same tokens as plain torch, or else warn and return None.

    The test logits have the width and the device of `like`.
    """
    params = params_of([Options.of(given) for given in _CHECKED * 2])
    keys = noise_keys((0, row, 0) for row in range(len(params)))
    logits = 2 * torch.randn(len(params), like.shape[1], generator=torch.Generator().manual_seed(0))
    try:
        found = choose_in_kernel(
            sample_tokens, logits.to(like.device, copy=True), params, keys
        ).cpu()
        if torch.equal(found, choose_plainly(logits, params, keys)):
            return sample_tokens
        fault = "it picks other tokens"
    except Exception as error:
        fault = f"{type(error).__name__}: {error}"
    logger.warning("The sampling kernel failed its check (%s); sampling in plain torch", fault)
    return None
