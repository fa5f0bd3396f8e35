"""The forms in which calls and answers travel between a server and a client.

Both are JSON, with arrays as base64. A Serve handle carries the same bytes as HTTP does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from serve_app.errors import RequestError
from serve_app.protocol.arrays import packed_array, unpacked_array
from serve_app.protocol.calls.types import Answer, Completion, ModelCall, ToolCall
from serve_app.protocol.internals import Lens
from serve_app.protocol.interventions import KINDS
from serve_app.protocol.messages import TokenScore
from serve_app.protocol.pooling import Classification
from serve_app.protocol.scoring import Score

CALLS_PATH = "/python/v1"
"""The route that answers a `ModelCall`. Its last part is the version of this format."""
TOO_LARGE = 413
"""The status by which a server asks for a call to be sent in smaller parts."""

_ARRAYS_OF_A_CHOICE = ("logits", "prompt_logits", "hidden_states")


def call_to_wire(call: ModelCall, part: Sequence[int]) -> dict[str, Any]:
    """Return the request body for the inputs of a whole call that have the indices `part`.

    Each array, and each input's own context, goes once into the list `shared`, and is replaced by
    `{"shared": its index}`.
    """
    shared: list[Any] = []
    references: dict[int, dict[str, int]] = {}

    def refer(value: Any) -> dict[str, int]:
        if id(value) not in references:
            references[id(value)] = {"shared": len(shared)}
            shared.append(packed_array(value) if isinstance(value, np.ndarray) else value)
        return references[id(value)]

    def refer_to_array(vector: Any) -> Any:
        return refer(vector) if isinstance(vector, np.ndarray) else vector

    own = {name: [values[n] for n in part] for name, values in call.own.items()}
    options, own = _with_replaced(call.options, own, refer, refer_to_array)
    inputs = [call.inputs[n] for n in part]
    body = vars(call) | {"inputs": inputs, "indices": part, "options": options, "own": own}
    if not own:
        del body["own"]
    return body | {"shared": shared} if shared else body


def call_from_wire(shared: Sequence[Any], **fields: Any) -> ModelCall:
    """Rebuild a call from the fields of `call_to_wire`'s result. Its arrays stay packed."""

    def look_up(value: Any) -> Any:
        if not (isinstance(value, dict) and value.keys() == {"shared"}):
            return value
        if type(index := value["shared"]) is not int or not 0 <= index < len(shared):
            raise RequestError("shared", f"has no item {index!a:.40}")
        return shared[index]

    options, own = _with_replaced(fields.pop("options"), fields.pop("own"), look_up, look_up)
    return ModelCall(options=options, own=own, **fields)


def _with_replaced(
    options: dict[str, Any],
    own: dict[str, list[Any]],
    for_context: Callable[[Any], Any],
    for_vector: Callable[[Any], Any],
) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Return a call's arguments with a function applied to each own context, and to each vector."""

    def intervention(item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        return {key: for_vector(value) if key in KINDS else value for key, value in item.items()}

    def interventions(items: Any) -> Any:
        return list(map(intervention, items)) if isinstance(items, list) else items

    if "interventions" in options:
        options = options | {"interventions": interventions(options["interventions"])}
    for name, function in (("context", for_context), ("interventions", interventions)):
        if name in own:
            own = own | {name: list(map(function, own[name]))}
    return options, own


def to_wire(value: Any) -> Any:
    """Return an answer's value as lists, dicts, strings and numbers."""
    if isinstance(value, Completion):
        fields = {name: one for name, one in vars(value).items() if one is not None}
        for name in fields.keys() & _ARRAYS_OF_A_CHOICE:
            fields[name] = packed_array(fields[name])
        if calls := fields.pop("tool_calls"):
            fields["tool_calls"] = list(map(vars, calls))
        return fields
    if isinstance(value, np.ndarray):
        return packed_array(value)
    if isinstance(value, Lens):  # Float32 holds every token id exactly.
        token_ids, logprobs = packed_array(value.token_ids), packed_array(value.logprobs)
        return vars(value) | {"token_ids": token_ids, "logprobs": logprobs}
    return list(map(to_wire, value)) if isinstance(value, list) else vars(value)


def from_wire(call: ModelCall, index: int, value: Any) -> Answer:
    """Rebuild an answer to `call` from the result of `to_wire`."""
    match call.method:
        case "generate" | "chat":
            choices = _completion(value) if call.stream else list(map(_completion, value))
            return Answer(index, choices)
        case "score":
            return Answer(index, Score(**value))
        case "embed" | "hidden_states":
            return Answer(index, unpacked_array(value))
        case "classify":
            return Answer(index, Classification(**value))
        case "lens":
            value["token_ids"] = unpacked_array(value["token_ids"]).astype(np.int64)
            value["logprobs"] = unpacked_array(value["logprobs"])
            return Answer(index, Lens(**value))


def _completion(fields: dict[str, Any]) -> Completion:
    for name in fields.keys() & ("logprobs", "prompt_logprobs"):
        fields[name] = [
            TokenScore(token, logprob, tuple(map(tuple, top)))
            for token, logprob, top in fields[name]
        ]
    for name in fields.keys() & _ARRAYS_OF_A_CHOICE:
        fields[name] = unpacked_array(fields[name])
    if "tool_calls" in fields:
        fields["tool_calls"] = [ToolCall(**call) for call in fields["tool_calls"]]
    return Completion(**fields)
