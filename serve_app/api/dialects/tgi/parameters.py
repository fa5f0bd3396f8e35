"""Translates the body of a TGI call into an engine request."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import Field

from serve_app.api.bodies import Body, with_options, with_whole_numbers
from serve_app.api.call import Call
from serve_app.api.limits import within_limits
from serve_app.api.served_model import ServedModel
from serve_app.errors import RequestError
from serve_app.protocol.input_processor import InputProcessor
from serve_app.protocol.messages import Request
from serve_app.protocol.options import FILTER_OPTIONS, MAX_CHOICES, MAX_LOGPROBS, default_of

_NEUTRAL = {name: default_of(name) for name in ("temperature", *FILTER_OPTIONS)}
_OUR_OPTIONS = (
    *_NEUTRAL,
    "seed",
    "stop",
    "stop_token_ids",
    "min_tokens",
    "ignore_eos",
    "priority",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "no_repeat_ngram_size",
    "num_beams",
    "length_penalty",
    "early_stopping",
    "logit_bias",
    "bad_words",
    "allowed_token_ids",
    "structured_outputs",
    "response_format",
    "interventions",
    "soft_prompt",
    "attention_window",
    "prefix_lm",
)


class TgiBody(Body):
    """The request body of Text Generation Inference (TGI)."""

    inputs: str = Field(examples=["Once upon a time"])
    parameters: dict[str, Any] = Field(
        {"do_sample": True},
        description="TGI's parameters, and most of our options.",
        examples=[{"seed": 1}],
    )
    stream: bool = Field(False, description="On POST /, send an event for each token.")

    runs_model = True


class Parameters(Body):
    """TGI's own fields in `parameters`. `_PARAMETERS` adds our options to them."""

    max_new_tokens: int | None = Field(None, ge=1)
    do_sample: bool = False
    best_of: int = Field(1, ge=1, le=MAX_CHOICES)
    truncate: int | None = Field(None, ge=1)
    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = Field(0, ge=0, le=MAX_LOGPROBS)
    grammar: dict[str, Any] | None = None
    adapter_id: str | None = None
    watermark: bool = False

    own_names: ClassVar[Mapping[str, str]] = {
        "max_tokens": "max_new_tokens",
        "truncate_prompt_tokens": "truncate",
        "adapter": "adapter_id",
    }
    fixed: ClassVar[Mapping[str, tuple[bool, ...]]] = {
        "skip_special_tokens": (True,),
        "include_stop_str_in_output": (True,),
    }

    @property
    def samples(self) -> bool:
        """True if the parameters ask for sampling. TGI is greedy otherwise."""
        return self.do_sample or any(getattr(self, name) != _NEUTRAL[name] for name in _NEUTRAL)

    @property
    def detailed(self) -> bool:
        return self.details or self.decoder_input_details


_PARAMETERS = with_options(Parameters, only=_OUR_OPTIONS)


@dataclass(frozen=True)
class TgiRequest:
    """An engine request, with the parts of the TGI call that are needed to write its reply."""

    inputs: str
    parameters: Parameters
    request: Request
    processor: InputProcessor


def translate(
    call: Call, given: dict[str, Any], model: ServedModel, stream: bool | None
) -> TgiRequest:
    """Check a TGI body and make its request. If `stream` is None, the body decides."""
    processor = model.processor
    call.field_names |= {"prompt": "inputs", "n": "best_of", **Parameters.own_names}
    _refuse_misplaced_parameters(given)
    given = {name: value for name, value in given.items() if name not in _PARAMETERS.model_fields}
    body = call.checked(TgiBody, given, model.adapters)
    stream = body.stream if stream is None else stream
    own = call.checked(_PARAMETERS, with_whole_numbers(body.parameters), model.adapters)
    if own.watermark:
        raise RequestError("watermark", "is not supported")
    if own.best_of > 1 and (stream or not own.samples):
        raise RequestError("best_of", "needs sampling, and cannot be streamed")
    if stream and own.decoder_input_details:
        raise RequestError("decoder_input_details", "cannot be streamed")
    adapter = own.adapter_id if own.adapter_id != "base" or "base" in processor.adapters else None
    defaults = processor.defaults(adapter)
    left_to_checkpoint = defaults and not {"do_sample", *_NEUTRAL} & own.model_fields_set
    chosen: dict[str, Any] = {} if own.samples or left_to_checkpoint else {"temperature": 0}
    if own.grammar and "structured_outputs" in own.model_fields_set:
        raise RequestError("grammar", "cannot be combined with another constraint")
    if own.grammar:
        call.field_names["structured_outputs"] = "grammar"
        chosen["structured_outputs"] = _constraint(own.grammar)
    options = own.options(
        adapter=adapter,
        max_tokens=own.max_new_tokens,
        n=own.best_of,
        truncate_prompt_tokens=own.truncate,
        logprobs=own.top_n_tokens if stream or own.detailed or own.best_of > 1 else None,
        skip_special_tokens=True,
        **chosen,
    )
    if own.do_sample and options.num_beams > 1:
        raise RequestError("num_beams", "cannot be combined with do_sample")
    request = processor.request(
        body.inputs,
        options,
        stream=stream,
        score_from=1 if own.decoder_input_details else None,
        cut=call.service.settings.lenient,
        default_tokens=None,
    )
    return TgiRequest(body.inputs, own, within_limits([request])[0], processor)


def _refuse_misplaced_parameters(given: dict[str, Any]) -> None:
    """Raise RequestError for a field at the body's top level that belongs inside `parameters`.

    Such a field is allowed if it is null, or is false or empty and equal to its default.
    """
    for name, value in given.items():
        if value is None or name not in _PARAMETERS.model_fields:
            continue
        # A body with no `parameters` samples, so ignoring `do_sample: false` would change the
        # result.
        if value or value != _PARAMETERS.model_fields[name].default or name == "do_sample":
            raise RequestError(name, "belongs inside parameters")


def _constraint(grammar: dict[str, Any]) -> dict[str, Any]:
    """Convert TGI's `grammar` to the value of our `structured_outputs` option."""
    match grammar:
        case {"type": "json" | "json_object" | "json_schema", "value": schema} if (
            schema is not None
        ):
            return {"json": schema}
        case {"type": "regex", "value": str(pattern)}:
            return {"regex": pattern}
    raise RequestError("grammar", "must have a type (json, json_schema or regex) and its value")
