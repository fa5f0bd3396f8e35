"""A request's sampling options as a numpy record, so that a step's options are one array.

This module imports no torch.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.protocol.messages import Request
from serve_app.protocol.options import FILTER_OPTIONS, Options, default_of

SAMPLING_PARAMS = np.dtype(
    [
        ("temperature", np.float64),
        *((name, np.float64) for name in FILTER_OPTIONS),
        ("shaping", np.float32, 4),  # The same options, in the form of `SamplingKernel`.
        ("beams", np.int64),  # The number of beams, or 0 without beam search.
        ("alternatives", np.int64),  # How many of the likeliest tokens to report.
        ("random", np.bool_),
        ("prefiltered", np.bool_),  # Whether the row has a filter that the kernel lacks.
        ("scored", np.bool_),  # Whether the chosen token's log-probability is needed.
        ("processed", np.bool_),  # Whether the row has a penalty, a mask or Kobold's stages.
        ("keeps_logits", np.bool_),
        ("beams_may_stop", np.bool_),  # Whether a stop string may end a beam.
    ],
    align=True,
)
Params = NDArray[Any]
"""An array of SAMPLING_PARAMS, one for each row of logits."""

_KERNEL_FILTERS = ("top_k", "top_p", "min_p")
"""The filters that the sampling kernel applies. Each is a threshold, which needs no sort."""
_LARGEST_TOP_K = 2**31


def sampling_params(
    options: Options, request: Request | None = None, *, unmasks: bool = False
) -> tuple[Any, ...]:
    """Return a request's sampling options as one record of SAMPLING_PARAMS.

    `unmasks` means that some of the request's stop tokens are vocabulary padding, which is normally
    masked. The record is then marked as `processed`, so that the sampler leaves them allowed.
    """
    beams = options.num_beams if options.num_beams > 1 else 0
    random = not (options.greedy or beams)
    row = {name: getattr(options, name) for name in FILTER_OPTIONS}
    row["top_k"] = min(max(options.top_k, 0), _LARGEST_TOP_K)
    prefiltered = random and any(
        row[name] != default_of(name) for name in FILTER_OPTIONS if name not in _KERNEL_FILTERS
    )
    row |= {
        "temperature": options.temperature,
        "shaping": _shaping(options, random=random, prefiltered=prefiltered),
        "beams": beams,
        "alternatives": options.logprobs or 0,
        "random": random,
        "prefiltered": prefiltered,
        "scored": options.logprobs is not None or (options.ranked and not beams),
        "processed": unmasks or (request is not None and _is_processed(request)),
        "keeps_logits": request is not None and request.return_logits,
        "beams_may_stop": bool(beams and options.stop),
    }
    return tuple(row[name] for name in SAMPLING_PARAMS.names or ())


def params_of(options: list[Options]) -> Params:
    return np.array([sampling_params(own) for own in options], SAMPLING_PARAMS)


def _shaping(options: Options, *, random: bool, prefiltered: bool) -> tuple[float, ...]:
    """Return the sampling kernel's arguments for one row: see `shaping` in `SamplingKernel`.

    The last, the lowest logit that top-k keeps, is -inf here. It is filled in at every step.
    """
    if not random:
        return (0, 0, -math.inf, -math.inf)
    if prefiltered:
        return (1, 0, -math.inf, -math.inf)
    log_share = math.log(options.min_p) if options.min_p else -math.inf
    return (options.temperature, 1 - options.top_p, log_share, -math.inf)


def _is_processed(request: Request) -> bool:
    """Whether a request's logits need work that the host prepares separately for each row.

    That is any penalty, bias, ban or token mask, or KoboldAI's ordered sampling stages.
    """
    options = request.options
    return options.repetition_penalty != 1 or any(
        (
            options.min_tokens,
            options.no_repeat_ngram_size,
            options.presence_penalty,
            options.frequency_penalty,
            request.biases,
            request.bad_words,
            request.allowed,
            request.grammar,
            request.chain,
        )
    )
