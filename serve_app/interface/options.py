"""The methods' keyword options, declared for editors and type checkers.

These mirror the pydantic classes that check the values, and a test keeps the two in step.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict


class Intervention(TypedDict, total=False):
    """One change to the residual stream. It has exactly one of `add`, `set` and `remove`.

    Their value is a list, array or tensor of the model's width, a matrix with a row for each of
    `positions`, or a stored vector's name.
    """

    layer: int
    add: Any
    set: Any
    remove: Any
    scale: float
    positions: Sequence[int] | None


Interventions = Sequence[Intervention | Mapping[str, Any]]


class ReadingOptions(TypedDict, total=False):
    """The options that every method takes."""

    adapter: str | None
    soft_prompt: str | int | None
    attention_window: int | None
    prefix_lm: bool | None
    interventions: Interventions | Sequence[Interventions] | None
    priority: int


class GenerationOptions(ReadingOptions, total=False):
    """The options of `generate` and `stream`."""

    max_tokens: int | None
    min_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    no_repeat_ngram_size: int
    logit_bias: dict[int, float] | None
    bad_words: str | Sequence[str]
    allowed_token_ids: Sequence[int]
    response_format: dict[str, Any] | None
    structured_outputs: dict[str, Any] | None
    seed: int | None
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    include_stop_str_in_output: bool
    skip_special_tokens: bool
    ignore_eos: bool
    n: int
    best_of: int | None
    num_beams: int
    length_penalty: float
    early_stopping: bool | Literal["never"]
    logprobs: int | None
    truncate_prompt_tokens: int | None
    stream_interval: int
    prompt_logprobs: bool
    logits: bool
    hidden_states: bool | Sequence[int]


class ChatOptions(GenerationOptions, total=False):
    """The options of `chat` and `stream_chat`."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    add_generation_prompt: bool
    continue_final_message: bool


class ClassifyOptions(ReadingOptions, total=False):
    """The options of `classify`."""

    truncate: bool
    truncate_prompt_tokens: int | None
    truncation_side: Literal["left", "right"] | None


class EmbedOptions(ClassifyOptions, total=False):
    """The options of `embed`."""

    input_type: Literal["query", "document"] | None
    dimensions: int | None
    normalize: bool | None
