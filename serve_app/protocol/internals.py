"""Hidden states and the logit lens: their options, requests, results and size limit."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from serve_app.errors import GenerationError, RequestError
from serve_app.model.config import ModelConfig
from serve_app.protocol.arrays import Floats
from serve_app.protocol.input_processor import InputProcessor, Prompt
from serve_app.protocol.interventions import check_layer, from_the_start
from serve_app.protocol.messages import Output, Request
from serve_app.protocol.options import MAX_LOGPROBS, Options
from serve_app.protocol.residual import Reading
from serve_app.settings.declared import Declared, described

MAX_CALL_NUMBERS = 2**26
"""The most numbers in the arrays of a server's reply, and in a call's vectors: 256 MiB of each."""
NUMBERS_PER_LENS_TOKEN = 16
"""What one of the lens's tokens counts for in that limit, with its id, text and log-probability."""


class _Layers(Declared):
    layers: list[int] | None = described(
        None, "The layers to read: 0 is the embedding, and n follows n blocks. Default: all."
    )

    noun = "an option"
    of_a_request = True


class StatesOptions(_Layers):
    positions: Literal["last", "all", "mean"] | list[int] = described(
        "last", "The tokens to read: last, all, their mean, or a list of positions."
    )


class LensOptions(_Layers):
    positions: Literal["last", "all"] | list[int] = described(
        "all", "The tokens to read: last, all, or a list of positions."
    )
    top: int = described(5, "Likeliest tokens to give for each state.", ge=1, le=MAX_LOGPROBS)


@dataclass(frozen=True)
class Lens:
    """The next tokens that the final LayerNorm and the head make of a prompt's hidden states."""

    tokens: list[str]
    """The prompt's tokens."""
    layers: list[int]
    positions: list[int]
    """The indices into `tokens` of the states that were read."""
    top_tokens: list[list[list[str]]]
    """[layers, positions, top]: the likeliest next tokens, best first."""
    token_ids: NDArray[np.int64]
    """The ids of `top_tokens`."""
    logprobs: Floats
    """The log-probabilities of `top_tokens`."""


class _Reader:
    """The base of `StateReader` and `LensReader`, which makes their requests."""

    def __init__(
        self,
        processor: InputProcessor,
        asked: StatesOptions | LensOptions,
        options: Options,
        top: int,
    ) -> None:
        if asked.positions == []:
            raise RequestError("positions", "must not be empty")
        self._processor = processor
        self._positions = asked.positions
        layers = _checked_layers("layers", asked.layers, processor.info.config)
        self._reading = Reading(layers, mean=asked.positions == "mean", lens=top)
        kept = {"priority", "truncate_prompt_tokens"}
        options = options.for_reading().but(
            max_tokens=0, seed=0, **options.model_dump(include=kept)
        )
        self._make = processor.maker(options, reading=self._reading)

    def request(self, prompt: Prompt) -> Request:
        request = self._make(prompt)
        length = len(request.prompt)
        if self._positions == "last":
            positions: tuple[int, ...] = (length - 1,)
        elif isinstance(self._positions, str):
            positions = tuple(range(length))
        else:
            try:
                positions = from_the_start(tuple(self._positions), length)
            except ValueError as error:
                raise RequestError("positions", str(error)) from None
        return replace(request, reading=self._reading._replace(positions=positions))


class StateReader(_Reader):
    """Turns each prompt into its hidden states, as [layers, positions, width]."""

    def __init__(self, processor: InputProcessor, asked: StatesOptions, options: Options) -> None:
        super().__init__(processor, asked, options, top=0)

    def result(self, request: Request, output: Output) -> Floats:
        if output.prompt_states is None:
            raise GenerationError(output.error or "the model failed")
        return output.prompt_states


class LensReader(_Reader):
    """Turns each prompt into its `Lens`."""

    def __init__(self, processor: InputProcessor, asked: LensOptions, options: Options) -> None:
        super().__init__(processor, asked, options, asked.top)

    def result(self, request: Request, output: Output) -> Lens:
        if output.lens is None or request.reading is None:
            raise GenerationError(output.error or "the model failed")
        label = self._processor.tokenizer.label
        token_ids = output.lens.token_ids
        distinct, places = np.unique(token_ids.ravel(), return_inverse=True)
        labels = np.array(list(map(label, distinct.tolist())), object)
        return Lens(
            tokens=list(map(label, request.prompt)),
            layers=list(request.reading.layers),
            positions=list(request.reading.positions),
            top_tokens=labels[places].reshape(token_ids.shape).tolist(),
            token_ids=token_ids,
            logprobs=output.lens.logprobs,
        )


def new_token_reading(asked: bool | list[int], config: ModelConfig) -> Reading | None:
    """Return the reading for a generation's `hidden_states`, which is true, false or its layers."""
    if asked is False:
        return None
    layers = _checked_layers("hidden_states", None if asked is True else asked, config)
    return Reading(layers, new_tokens=True)


def internal_field(request: Request) -> str | None:
    """Return the field by which a request needs the setting `internals`, or None if it does not."""
    if request.return_logits:
        return "logits"
    if request.reading:
        return "lens" if request.reading.lens else "hidden_states"
    if any(change.name is None for change in request.changes):
        return "interventions"
    return None


def returned_numbers(request: Request, config: ModelConfig) -> int:
    """Return the most numbers that the logits, states and lens of a request's outputs can hold."""
    options = request.options
    numbers = 0
    if request.return_logits:
        numbers += options.branches * (len(request.prompt) + options.max_tokens) * config.vocab_size
    if reading := request.reading:
        rows = 1 if reading.mean else len(reading.positions)
        if reading.new_tokens:
            rows += options.branches * options.max_tokens
        width = reading.lens * NUMBERS_PER_LENS_TOKEN or config.width
        numbers += len(reading.layers) * rows * width
    return numbers


def size_refusal(requests: Iterable[Request], config: ModelConfig) -> RequestError | None:
    """Return the error for a call whose reply or vectors are over a server's limit, or None."""
    returned = given = 0
    for request in requests:
        returned += returned_numbers(request, config)
        given += sum(change.vectors.size for change in request.changes)
        if returned > MAX_CALL_NUMBERS:
            return RequestError(str(internal_field(request)), _too_large(request, config))
        if given > MAX_CALL_NUMBERS:
            problem = (
                f"the vectors of one call's prompts may have at most {MAX_CALL_NUMBERS} numbers"
            )
            return RequestError("interventions", f"{problem}; send fewer prompts at once")
    return None


def _too_large(request: Request, config: ModelConfig) -> str:
    limit = f"a server's reply holds at most {MAX_CALL_NUMBERS} numbers (256 MiB)"
    if (own := returned_numbers(request, config)) <= MAX_CALL_NUMBERS:
        return f"{limit}; send fewer prompts at once"
    if request.return_logits:
        way_out = f"That is the logits of {MAX_CALL_NUMBERS // config.vocab_size} tokens"
        way_out += ". Lower max_tokens"
    elif request.options.max_tokens:
        way_out = "Ask for fewer layers, lower max_tokens"
    else:
        way_out = "Ask for fewer layers or positions"
    return f"{limit}, and this prompt's could have {own}. {way_out}, or use LLM"


def _checked_layers(field: str, layers: list[Any] | None, config: ModelConfig) -> tuple[int, ...]:
    if layers is None:
        return tuple(range(config.layers + 1))
    try:
        for layer in layers:
            check_layer(layer, config)
    except ValueError as error:
        raise RequestError(field, str(error)) from None
    if not 0 < len(layers) == len(set(layers)):
        raise RequestError(field, "must list at least one layer, and none of them twice")
    return tuple(layers)
