"""Translates our request options for transformers' `generate`, and adds the processors it lacks."""

import llguidance
import llguidance.numpy
import torch
from transformers import LogitsProcessor

_SAME_IN_BOTH = (
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "num_beams",
)
_JSON_ON_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def generation_arguments(options: dict, tokenizer) -> dict:
    """Return the arguments of `generate` for the options that it has."""
    arguments = {name: options[name] for name in _SAME_IN_BOTH if name in options}
    arguments["max_new_tokens"] = options["max_tokens"]
    if options["temperature"]:
        arguments = {
            "do_sample": True,
            "temperature": options["temperature"],
            "top_k": 0,
        } | arguments
    if biases := options.get("logit_bias"):
        arguments["sequence_bias"] = [[[token], bias] for token, bias in biases.items()]
    if words := options.get("bad_words"):
        spellings = [space + word for word in words for space in ("", " ")]
        arguments["bad_words_ids"] = tokenizer(spellings).input_ids
    return arguments


class CountPenalties(LogitsProcessor):
    """OpenAI's presence and frequency penalties, on the tokens from position `start` on."""

    def __init__(self, options: dict, start: int) -> None:
        self._options = options
        self._start = start

    def __call__(self, tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        new = tokens[:, self._start :]
        counts = (new[:, :, None] == new[:, None]).sum(2)
        penalties = self._options["presence_penalty"] + self._options["frequency_penalty"] * counts
        return logits.scatter_(1, new, logits.gather(1, new) - penalties)


def compile_schema(schema: dict, vocabulary: llguidance.LLTokenizer) -> llguidance.LLMatcher:
    grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, _JSON_ON_ONE_LINE)
    return llguidance.LLMatcher(vocabulary, grammar)


class FollowGrammar(LogitsProcessor):
    """Masks each row's logits with its own copy of an llguidance matcher."""

    def __init__(self, matcher: llguidance.LLMatcher, rows: int) -> None:
        self._matchers = [matcher.deep_copy() for _ in range(rows)]
        self._masks = None

    def __call__(self, tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        if self._masks is None:
            self._masks = llguidance.numpy.allocate_token_bitmask(*logits.shape)
        else:
            for matcher, token in zip(self._matchers, tokens[:, -1].tolist(), strict=True):
                matcher.consume_token(token)
        for row, matcher in enumerate(self._matchers):
            llguidance.numpy.fill_next_token_bitmask(matcher, self._masks, row)
        llguidance.numpy.apply_token_bitmask_inplace(logits.numpy(), self._masks)
        return logits
