"""The forms in which calls and answers travel between a server and a client.

Answers are JSON, with arrays as base64. A Serve handle carries the same bytes as HTTP does.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.protocol.calls.types import Answer, Completion, ModelCall, ToolCall
from serve_app.protocol.messages import TokenScore
from serve_app.protocol.pooling import Classification, packed_vector, unpacked_vector
from serve_app.protocol.scoring import Score

CALLS_PATH = "/python/v1"
"""The route that answers a `ModelCall`. Its last part is the version of this format."""
TOO_LARGE = 413
"""The status by which a server asks for a call to be sent in smaller parts."""


def to_wire(value: Any) -> Any:
    """Return an answer's value as lists, dicts, strings and numbers."""
    if isinstance(value, Completion):
        fields = {name: one for name, one in vars(value).items() if one is not None}
        for name in fields.keys() & ("logits", "prompt_logits"):
            fields[name] = to_wire(fields[name])
        if calls := fields.pop("tool_calls"):
            fields["tool_calls"] = list(map(vars, calls))
        return fields
    if isinstance(value, np.ndarray):
        return {"shape": value.shape, "float32": packed_vector(value)}
    return list(map(to_wire, value)) if isinstance(value, list) else vars(value)


def from_wire(call: ModelCall, index: int, value: Any) -> Answer:
    """Rebuild an answer to `call` from the result of `to_wire`."""
    match call.method:
        case "generate" | "chat":
            choices = _completion(value) if call.stream else list(map(_completion, value))
            return Answer(index, choices)
        case "score":
            return Answer(index, Score(**value))
        case "embed":
            return Answer(index, _array(value))
        case "classify":
            return Answer(index, Classification(**value))


def _completion(fields: dict[str, Any]) -> Completion:
    for name in fields.keys() & ("logprobs", "prompt_logprobs"):
        fields[name] = [
            TokenScore(token, logprob, tuple(map(tuple, top)))
            for token, logprob, top in fields[name]
        ]
    for name in fields.keys() & ("logits", "prompt_logits"):
        fields[name] = _array(fields[name])
    if "tool_calls" in fields:
        fields["tool_calls"] = [ToolCall(**call) for call in fields["tool_calls"]]
    return Completion(**fields)


def _array(packed: dict[str, Any]) -> NDArray[np.float32]:
    return unpacked_vector(packed["float32"]).reshape(packed["shape"]).copy()


class HandleRequest(NamedTuple):
    """A request to the HTTP application, as it travels through a Serve handle."""

    request_id: str
    method: str
    path: str
    body: bytes


class HandleReply(NamedTuple):
    """The next part of the reply to a `HandleRequest`."""

    request_id: str
    status: int
    retry_after: str | None
    body: bytes
    is_last: bool
