"""Turns a method's arguments into a `ModelCall`, which is plain data."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

from serve_app.protocol.calls.tasks import checked_prompt
from serve_app.protocol.calls.types import Method, ModelCall
from serve_app.protocol.input_processor import Prompt
from serve_app.protocol.options import whole_if_integral

Prompts = Prompt | Sequence[Prompt]
Messages = Sequence[Mapping[str, Any]]
Conversations = Messages | Sequence[Messages]

_INPUT_NAMES = {"generate": "prompts", "score": "text", "embed": "inputs", "classify": "inputs"}


def model_call(
    method: Method, inputs: Any, options: Mapping[str, Any], *, stream: bool = False
) -> ModelCall:
    """Return the call, with a copy of its inputs. The options are checked beside the model."""
    inputs = _plain(inputs)
    is_list = isinstance(inputs, list)
    if method == "chat":  # A list of messages is one conversation.
        each = inputs if is_list and inputs and isinstance(inputs[0], list) else [inputs]
    else:  # A list of token ids is one prompt.
        each = inputs if is_list and not (inputs and isinstance(inputs[0], Number)) else [inputs]
        for prompt in each:
            checked_prompt(prompt, _INPUT_NAMES[method])
    return ModelCall(
        method=method,
        inputs=each,
        options={name: whole_if_integral(_plain(value)) for name, value in options.items()},
        stream=stream,
        indices=range(len(each)),
        total=len(each),
    )


def _plain(value: Any) -> Any:
    """Return a copy of a value, with its arrays, tensors, tuples and ranges turned into lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, str | bytes) or not isinstance(value, Sequence | Mapping):
        return value
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    return [item if type(item) is int else _plain(item) for item in value]
