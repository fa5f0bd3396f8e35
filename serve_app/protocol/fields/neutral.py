"""Other servers' fields that a route cannot honour, and the neutral values that it accepts.

A value is neutral if the result is the same with the field as without it.
"""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

from serve_app.protocol.options import FILTER_OPTIONS, Options, default_of


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


EMPTY: tuple[object, ...] = (None, "", [], {})
"""The values that are neutral for every field."""

SAMPLERS_OFF_AT_ZERO = _names("""
    top_a mirostat dry_multiplier xtc_probability top_n_sigma nsigma smoothing_factor skew
    dynamic_temperature dynatemp_range dynatemp_min dynatemp_max adaptive_target epsilon_cutoff
    eta_cutoff penalty_alpha diversity_penalty encoder_no_repeat_ngram_size repetition_decay
    exponential_decay_length_penalty min_length max_length max_time minimum_message_content_tokens
    bad_words_ids force_words_ids sequence_bias suppress_tokens begin_suppress_tokens
    forced_bos_token_id forced_eos_token_id custom_token_bans ban_eos_token use_default_badwordsids
    logits_processors token_healing dola_layers grammar_lazy grammar_retain_state structural_tag
    watermark watermarking_config use_beam_search truncation_length lora_request lora_path
""")
SAMPLERS_OFF_AT_ONE = _names("""
    tfs guidance_scale cfg_scale encoder_repetition_penalty num_beam_groups do_sample
""")
_OFF_AT_ZERO = SAMPLERS_OFF_AT_ZERO | _names("""
    prompt messages input inputs text system system_prompt memory suffix input_prefix input_suffix
    prompt_embeds documents images image_data tools functions chat_template chat_template_kwargs
    continue_final_message lora generation_config sampling_params parameters resume
    echo return_full_text top_logprobs prompt_logprobs top_n_tokens return_token_ids
    return_tokens_as_token_ids singleline frmttriminc frmtrmblln frmtrmspch frmtadsnsp
""")
_WITHOUT_EFFECT = _names("""
    mirostat_tau mirostat_eta dry_base dry_allowed_length dry_penalty_last_n dry_range
    dry_sequence_breakers xtc_threshold smoothing_curve dynatemp_low dynatemp_high
    dynatemp_exponent adaptive_decay negative_prompt grammar_triggers min_keep length_penalty
    early_stopping

    api_type api_server streaming can_abort gui_settings quiet use_story use_memory
    use_authors_note use_world_info replace_instruct_placeholders include_reasoning add_bos_token
    pad_token_id use_cache cache_prompt id_slot n_keep num_ctx max_tokens_second speculative_ngram
    guided_decoding_backend priority stream_interval reasoning_effort verbosity prompt_cache_key
    prompt_cache_options prompt_cache_retention
""")
"""Fields that are neutral at any value. The first group tunes samplers that another field must
turn on, and the second does not affect the generated text."""

_TOKEN_IDS = ("forced_bos_token_id", "forced_eos_token_id")
"""Fields for which 0 is not neutral, because 0 is a token id: Pythia's end token."""
_REPETITION_FIELDS = ("rep_pen_range", "rep_pen_slope")
_ORDER_FIELDS = ("temperature_last", "sampler_order", "samplers", "sampler_priority")
_OUR_ORDER = ("temperature", *FILTER_OPTIONS)
_COMMUTING = (("temperature", "top_k"), ("top_k", "min_p"))
"""Pairs of samplers that give the same distribution in either order."""
_ORDER_ITEMS = {"0": "top_k", "2": "top_p", "4": "typical_p", "5": "temperature"}
_ORDER_ITEMS |= {"typ_p": "typical_p"}
"""Maps Kobold's sampler numbers, and llama.cpp's sampler names, to our names."""
_WHOLE_CONTEXT = 2048

KNOWN = (
    _OFF_AT_ZERO
    | SAMPLERS_OFF_AT_ONE
    | _WITHOUT_EFFECT
    | {*_REPETITION_FIELDS, *_ORDER_FIELDS, *Options.model_fields}
)
"""Every field whose neutral values this module knows."""


def objection(name: str, value: Any, honoured: Mapping[str, Any]) -> str | None:
    """Return the reason to refuse an unsupported field of `KNOWN`, or None if it can be dropped.

    `honoured` holds the request's other fields, on which the answer can depend.
    """
    if name in _WITHOUT_EFFECT or value in EMPTY:
        return None
    if name in _ORDER_FIELDS:
        if _keeps_our_order(name, value, honoured):
            return None
        return f"is not supported: samplers run in the order {', '.join(_OUR_ORDER)}"
    if name in _REPETITION_FIELDS:
        if honoured.get("repetition_penalty") in (None, 1) or _penalises_evenly(name, value):
            return None
        return "is not supported: repetition_penalty covers the whole text evenly; send 0"
    if name in _OFF_AT_ZERO:
        is_off = isinstance(value, int | float) and value <= 0 and name not in _TOKEN_IDS
    elif name in SAMPLERS_OFF_AT_ONE or name == "best_of":
        is_off = value == 1
    else:
        is_off = value == default_of(name) or (name, value) in (
            ("top_k", -1),
            ("seed", -1),
            ("logprobs", False),
        )
    return (
        None
        if is_off
        else f"is not a supported field here, and {value!a:.40} would change the result"
    )


def _penalises_evenly(name: str, value: Any) -> bool:
    """Whether a `rep_pen_range` or `rep_pen_slope` value matches our repetition penalty.

    Our penalty is the same for every token of the prompt and output.
    """
    if name == "rep_pen_slope":
        return value in (0, 1)  # A flat slope is 0 in KoboldAI United, and 1 in KoboldCpp.
    return isinstance(value, int) and not 0 < value < _WHOLE_CONTEXT


def _keeps_our_order(name: str, value: Any, honoured: Mapping[str, Any]) -> bool:
    """Return whether the requested order of samplers gives the same distribution as ours."""
    if name == "temperature_last":
        value = [*_OUR_ORDER[1:], "temperature"] if value else []
    elif isinstance(value, str):
        value = value.replace(",", " ").replace(";", " ").split()
    if not isinstance(value, list):
        return False
    if honoured.get("temperature") == 0 or honoured.get("top_k") == 1:
        return True
    order = [_ORDER_ITEMS.get(str(item), item) for item in value]
    used = [
        sampler
        for sampler in _OUR_ORDER
        if sampler in order and honoured.get(sampler) not in (None, -1, default_of(sampler))
    ]
    return all(
        order.index(first) < order.index(second) or (first, second) in _COMMUTING
        for first, second in combinations(used, 2)
    )
