"""The names that vLLM, llama.cpp, TGI, KoboldCpp, transformers and others use for our options."""

_OTHER_NAMES = {
    "max_tokens": (
        "max_new_tokens",
        "max_completion_tokens",
        "max_output_tokens",
        "generate_tokens_limit",
        "n_predict",
        "num_predict",
    ),
    "min_tokens": ("min_new_tokens",),
    "typical_p": ("typical", "typ_p"),
    "repetition_penalty": ("repeat_penalty", "rep_pen"),
    "seed": ("sampler_seed", "random_seed"),
    "stop": ("stop_sequence", "stop_sequences", "stop_strings", "stopping_strings"),
    "stop_token_ids": ("eos_token_id",),
    "bad_words": ("banned_strings", "banned_tokens"),
    "ignore_eos": ("bypass_eos",),
    "n": ("num_return_sequences",),
    "logprobs": ("n_probs",),
    "truncate_prompt_tokens": ("truncate",),
    "adapter": ("adapter_id",),
    # Only Kobold's routes have these.
    "mirostat": ("mirostat_mode",),
    "tfs": ("tfs_z", "tail_free_sampling"),
    "rep_pen_range": ("repeat_last_n", "repetition_penalty_range", "penalty_range"),
    "rep_pen_slope": ("repetition_penalty_slope",),
}
SYNONYMS = {other: ours for ours, others in _OTHER_NAMES.items() for other in others}
"""Maps another server's name for a field to our name for it."""

UNSET = {"n_predict": -1, "num_predict": -1, "repeat_last_n": -1, "n_probs": 0}
"""Maps a synonym to its value for "not set", which our own field would read differently."""

CONSTRAINT_KINDS = {
    "guided_json": "json",
    "guided_json_object": "json_object",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "guided_whitespace_pattern": "whitespace_pattern",
    "json_schema": "json",
    "grammar": "grammar",
    "grammar_string": "grammar",
    "ebnf": "grammar",
    "regex": "regex",
    "regex_pattern": "regex",
}
"""Maps another server's constraint field to its key in our `structured_outputs`."""
