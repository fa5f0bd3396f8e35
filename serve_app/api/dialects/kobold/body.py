"""Translates a Kobold generation body into an engine request, with KoboldAI United's defaults."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from serve_app.api.bodies import Body, ListOf, with_options
from serve_app.api.call import Call
from serve_app.api.served_model import ServedModel
from serve_app.errors import RequestError
from serve_app.protocol.chain import Chain, Stage
from serve_app.protocol.constraints.forms import constraint_of
from serve_app.protocol.fields.translate import add_constraint
from serve_app.protocol.input_processor import InputProcessor
from serve_app.protocol.messages import Request
from serve_app.protocol.options import FILTER_OPTIONS, GREEDY_BELOW, Options, default_of

DEFAULT_LENGTH = 200
_NUMBERED: tuple[Stage, ...] = (
    "top_k",
    "top_a",
    "top_p",
    "tfs",
    "typical_p",
    "temperature",
    "repetition_penalty",
)
"""The sampler that each number in `sampler_order` stands for."""
_USUAL_ORDER = [6, 0, 1, 2, 3, 4, 5]
_NEUTRAL = {"top_k": 0, "top_a": 0, "min_p": 0}
"""Maps a sampler to the value that turns it off. For any sampler not listed, that value is 1."""
_LEFT_TO_THE_CHAIN = {
    name: default_of(name) for name in ("temperature", *FILTER_OPTIONS, "repetition_penalty")
}
"""The engine's usual sampling options, at the values that turn them off. A Kobold request carries
its samplers in a `Chain` instead, which applies them in the client's order."""
Share = Annotated[float, Field(ge=0, le=1)]


class KoboldBody(Body):
    prompt: str = Field(examples=["Once upon a time"])
    memory: str = Field("", description="Text before the prompt, which is trimmed last.")
    max_length: int = Field(DEFAULT_LENGTH, ge=1, description="The most tokens to generate.")
    max_context_length: int | None = Field(
        None, ge=2, description="The most tokens, counting the prompt's."
    )
    temperature: float = Field(0.5, ge=0, le=1000)
    top_k: int = Field(0, ge=-1)
    top_a: float = Field(0, ge=0)
    top_p: Share = 0.9
    min_p: Share = 0
    tfs: Share = 1
    typical: Share = 1
    rep_pen: float = Field(1.1, ge=0.01, le=100)
    rep_pen_range: int = Field(2048, ge=0, le=2**31)
    rep_pen_slope: float = Field(1, ge=0, le=1000)
    mirostat: int = Field(0, ge=0, le=2)
    mirostat_tau: float = Field(5, ge=0, le=1000)
    mirostat_eta: float = Field(0.1, ge=0, le=1000)
    sampler_order: ListOf[Annotated[int, Field(ge=0, le=6)]] = _USUAL_ORDER
    sampler_seed: int = Field(-1, description="The seed for sampling; -1 picks a random one.")
    stop_sequence: ListOf[str] = Field(
        [], description="Stop strings. The match stays in the text unless `trim_stop` is true."
    )
    trim_stop: bool = False
    singleline: bool = False
    use_default_badwordsids: bool = Field(False, description="Never generate an end token.")
    ban_eos_token: bool = Field(
        False, description="KoboldCpp's name for `use_default_badwordsids`."
    )
    bypass_eos: bool = False
    render_special: bool = False
    grammar: str = Field("", description="A grammar in GBNF that the text must follow.")
    genkey: str = Field("", description="Names this generation for the check and abort routes.")

    own_names: ClassVar[Mapping[str, str]] = {
        "max_tokens": "max_length",
        "stop": "stop_sequence",
        "seed": "sampler_seed",
        "typical_p": "typical",
        "repetition_penalty": "rep_pen",
        "ignore_eos": "bypass_eos",
        "truncation_length": "max_context_length",
    }
    fixed: ClassVar[Mapping[str, tuple[bool, ...]]] = {"temperature_last": (True, False)}


BODY = with_options(
    KoboldBody,
    only=[
        "n",
        "min_tokens",
        "presence_penalty",
        "frequency_penalty",
        "logit_bias",
        "bad_words",
        "no_repeat_ngram_size",
        "allowed_token_ids",
        "stop_token_ids",
        "response_format",
        "structured_outputs",
        "skip_special_tokens",
        "include_stop_str_in_output",
        "adapter",
        "soft_prompt",
        "attention_window",
        "prefix_lm",
        "interventions",
        "priority",
    ],
)


def translate(call: Call, given: dict[str, Any], model: ServedModel) -> tuple[KoboldBody, Request]:
    """Check a Kobold body, trim its prompt to fit the context, and make its request.

    The request always streams, so that the check and abort routes can return the text so far.
    """
    processor = model.processor
    call.field_names |= BODY.own_names
    if add_constraint(given, "grammar", given.pop("grammar", None)):
        call.field_names["structured_outputs"] = "grammar"
    # Kobold's clients add samplers with each release, and send those that are off as 0 or false.
    body = call.checked(BODY, given, model.adapters, off_at_zero=True)
    body = body.with_defaults(processor.defaults(vars(body)["adapter"]))
    options = _options(body)
    constraint = constraint_of(options)
    if (body.use_default_badwordsids or body.ban_eos_token) and not constraint:
        bans = dict.fromkeys(processor.info.end_tokens, -math.inf)
        options = options.but(logit_bias=(options.logit_bias or {}) | bans)
    context = min(body.max_context_length or processor.info.config.context, processor.room(options))
    length = body.max_length
    if not options.limits_length and length >= context:
        length = context // 2
    if length >= context:
        problem = f"is {length}, which leaves the prompt no room in a context of {context}"
        raise RequestError("max_length", problem)
    prompt = _trimmed(body, context - length, processor)
    if constraint and body.max_context_length and not options.limits_length:
        options = options.but(max_tokens=context - max(len(prompt), 1))
    return body, processor.request(
        prompt,
        options,
        stream=True,
        chain=_chain(body, processor.info.config.vocab_size),
        cut="max_length" not in body.model_fields_set,
        default_tokens=length,
    )


def _options(body: KoboldBody) -> Options:
    given = body.model_fields_set
    stops = [stop for stop in body.stop_sequence if stop]
    if body.singleline:
        stops.append("\n")
    shown = {
        "include_stop_str_in_output": not body.trim_stop,
        "skip_special_tokens": not body.render_special,
    }
    return body.options(
        **_LEFT_TO_THE_CHAIN,
        **{name: value for name, value in shown.items() if name not in given},
        max_tokens=body.max_length if "max_length" in given else None,
        seed=body.sampler_seed,
        stop=stops,
        ignore_eos=body.bypass_eos,
        logprobs=0 if body.mirostat else None,
    )


def _trimmed(body: KoboldBody, space: int, processor: InputProcessor) -> list[int]:
    """Return the tokens of the `memory` field and then the prompt, cut to `space` tokens.

    Tokens are dropped from the start of the prompt first, and then from the start of `memory`.
    """
    memory = processor.last_tokens(body.memory, space, "memory")
    prompt = processor.last_tokens(body.prompt, space)
    return memory + prompt[max(len(prompt) + len(memory) - space, 0) :]


def _chain(body: KoboldBody, vocab_size: int) -> Chain:
    """Return the samplers that the body turns on, in the order of `sampler_order`."""
    if len(set(order := body.sampler_order)) < len(order):
        raise RequestError("sampler_order", "names a sampler twice")
    # Samplers that are not listed go first. Older clients leave out the repetition penalty.
    names = [_NUMBERED[n] for n in [*(n for n in _USUAL_ORDER if n not in order), *order]]
    names.insert(names.index("top_p") + 1, "min_p")
    if body.mirostat:
        names = ["repetition_penalty", "temperature"]
    values: dict[Stage, float] = {
        name: getattr(body, body.own_names.get(name, name)) for name in names
    }
    if not 0 < values.get("top_k", 1) < vocab_size:
        del values["top_k"]
    stages = {name: value for name, value in values.items() if value != _NEUTRAL.get(name, 1)}
    if body.temperature < GREEDY_BELOW:
        del stages["temperature"]
        stages.pop("top_k", None)
        stages["top_k"] = 1
    elif body.mirostat:
        stages["mirostat"] = body.mirostat
    return Chain(
        stages=stages,
        penalty_range=body.rep_pen_range,
        penalty_slope=body.rep_pen_slope,
        mirostat_tau=body.mirostat_tau,
        mirostat_eta=body.mirostat_eta,
    )
