"""Translates a task's `generation_kwargs` into our options, with the meanings of `--model hf`."""

from typing import Any

from lm_eval.models.utils import normalize_gen_kwargs

from serve_app.errors import RequestError

_DEFAULT_NEW_TOKENS = 256
_TRANSFORMERS_TOP_K = 50
"""The `top_k` with which transformers samples if it is given none."""
_SAME_NAME = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "num_beams",
    "length_penalty",
    "early_stopping",
)


def generation_options(given: dict[str, Any], max_length: int) -> dict[str, Any]:
    """Return the options of `generate`, or raise RequestError for an argument that has none.

    A prompt loses its first tokens if it leaves no room for the new ones within `max_length`.
    """
    options = dict(normalize_gen_kwargs(given, _DEFAULT_NEW_TOKENS))
    samples, until, new_tokens = map(options.pop, ("do_sample", "until", "max_gen_toks"))
    if unknown := [name for name in options if name not in _SAME_NAME]:
        known = ", ".join(("until", "max_gen_toks", "do_sample", *_SAME_NAME))
        raise RequestError(unknown[0], f"is not among the supported generation_kwargs: {known}")
    if new_tokens >= max_length:
        problem = f"is {new_tokens}, which leaves no room for a prompt in {max_length} tokens"
        raise RequestError("max_gen_toks", problem)
    if samples and options.get("num_beams", 1) > 1:
        raise RequestError("num_beams", "cannot be combined with do_sample")
    return {
        "temperature": 0,
        **({"top_k": _TRANSFORMERS_TOP_K} if samples else {}),
        **options,
        "stop": [stop for stop in until if stop],
        "max_tokens": new_tokens,
        "truncate_prompt_tokens": max_length - new_tokens,
        "skip_special_tokens": True,
    }
