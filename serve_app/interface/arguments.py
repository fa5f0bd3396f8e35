"""Turns a method's arguments into a `ModelCall`, which is plain data."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

from serve_app.errors import RequestError
from serve_app.protocol.arrays import as_floats
from serve_app.protocol.calls.tasks import checked_prompt
from serve_app.protocol.calls.types import Method, ModelCall
from serve_app.protocol.input_processor import Prompt
from serve_app.protocol.interventions import KINDS
from serve_app.protocol.options import whole_if_integral

Prompts = Prompt | Sequence[Prompt]
Messages = Sequence[Mapping[str, Any]]
Conversations = Messages | Sequence[Messages]

_INPUT_NAMES = {"score": "text", "embed": "inputs", "classify": "inputs"}


def model_call(
    method: Method, inputs: Any, options: Mapping[str, Any], *, stream: bool = False
) -> ModelCall:
    """Return the call, with a copy of its inputs. The options are checked beside the model."""
    inputs = _plain(inputs)
    is_list = isinstance(inputs, list)
    if method == "chat":  # A list of messages is one conversation.
        each = inputs if is_list and inputs and isinstance(inputs[0], list) else [inputs]
    else:  # A list of token ids is one prompt.
        each = inputs if inputs == [] or _has_prompts(inputs) else [inputs]
        for prompt in each:
            checked_prompt(prompt, _INPUT_NAMES.get(method, "prompts"))
    shared = {
        name: _interventions(value, {}) if name == "interventions" else _plain(value)
        for name, value in options.items()
    }
    own = {}
    if method == "score" and _has_prompts(shared.get("context")):
        own["context"] = _interned(shared.pop("context"))
    if isinstance(given := shared.get("interventions"), list) and list in map(type, given):
        own["interventions"] = shared.pop("interventions")
    for name, values in own.items():
        if len(values) != len(each):
            problem = f"must have one for each of the {len(each)} inputs, not {len(values)}"
            raise RequestError(name, problem)
    return ModelCall(
        method=method,
        inputs=each,
        options={name: whole_if_integral(value) for name, value in shared.items()},
        own=own,
        stream=stream,
        indices=range(len(each)),
        total=len(each),
    )


def _has_prompts(value: Any) -> bool:
    """Return whether a value is a list of prompts, and not one prompt's text or token ids."""
    return isinstance(value, list) and bool(value) and not isinstance(value[0], Number)


def _interned(contexts: list[Any]) -> list[Any]:
    """Return the contexts with equal ones replaced by one object."""
    seen: dict[Any, Any] = {}
    return [seen.setdefault(one if isinstance(one, str) else (repr(one),), one) for one in contexts]


def _interventions(value: Any, copies: dict[int, tuple[Any, Any]]) -> Any:
    """Return a copy of a list of interventions, or of a list of lists, with vectors as arrays.

    `copies` maps an object's id to the object and its copy. A vector or a list that the caller used
    many times is copied once, so it is also sent and checked once.
    """
    if isinstance(value, Mapping):
        return {
            key: _vector(item, copies) if key in KINDS else _plain(item)
            for key, item in value.items()
        }
    if not isinstance(value, list | tuple):
        return _plain(value)
    if id(value) not in copies:
        copies[id(value)] = value, [_interventions(item, copies) for item in value]
    return copies[id(value)][1]


def _vector(value: Any, copies: dict[int, tuple[Any, Any]]) -> Any:
    if value is None or isinstance(value, str):
        return value
    if id(value) not in copies:
        try:
            copies[id(value)] = value, as_floats(value)
        except ValueError:  # The check beside the model says which intervention is wrong.
            copies[id(value)] = value, _plain(value)
    return copies[id(value)][1]


def _plain(value: Any) -> Any:
    """Return a copy of a value, with its arrays, tensors, tuples and ranges turned into lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, str | bytes) or not isinstance(value, Sequence | Mapping):
        return value
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    return [item if type(item) is int else _plain(item) for item in value]
