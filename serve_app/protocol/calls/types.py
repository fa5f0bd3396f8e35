"""A call of the Python interface as plain data, and the types that answer it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.protocol.messages import TokenScore
from serve_app.protocol.options import MAX_POOLED_INPUTS, MAX_PROMPTS

Method = Literal["generate", "chat", "score", "embed", "classify", "hidden_states", "lens"]


@dataclass(frozen=True, kw_only=True)
class ModelCall:
    """One call of a method on a list of inputs, or the part of such a call that is sent at once."""

    method: Method
    inputs: Sequence[Any]
    """Prompts, or for `chat` conversations."""
    options: dict[str, Any]
    """The caller's other arguments, which have not been checked yet."""
    own: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The arguments that have a value for each of `inputs`: `context` and `interventions`.

    Equal contexts should be one object, so that they are sent and tokenised once.
    """
    stream: bool = False
    indices: Sequence[int]
    """The index of each of `inputs` in the caller's whole list, for answers and error messages."""
    total: int
    """The length of the caller's whole list."""

    @property
    def pools(self) -> bool:
        """Whether each input becomes one pooled hidden state, to embed or to classify."""
        return self.method in ("embed", "classify")

    @property
    def most_inputs(self) -> int:
        """The most inputs that a server takes in one request for this method."""
        return MAX_POOLED_INPUTS if self.pools else MAX_PROMPTS

    def sending_order(self) -> list[int]:
        """Return a whole call's indices, with the texts of each context next to each other."""
        if (contexts := self.own.get("context")) is None:
            return list(self.indices)
        firsts: dict[int, int] = {}
        return sorted(self.indices, key=lambda n: firsts.setdefault(id(contexts[n]), n))

    def first_part(self, indices: Iterable[int], size: int) -> list[int]:
        """Return up to `size` of a whole call's `indices`, ending with a context's last text.

        A context with more texts than that is divided.
        """
        part = list(islice(indices, size + 1))
        if len(part) > size and (contexts := self.own.get("context")):
            return [n for n in part if contexts[n] is not contexts[part[size]]] or part[:size]
        return part[:size]


class Answer(NamedTuple):
    """The result for one input or, in a stream, one piece of one of its choices."""

    input_index: int
    value: Any
    """A list of choices or one piece, a `Score`, an array, a `Classification` or a `Lens`."""


@dataclass(frozen=True)
class ToolCall:
    """A function that a chat's reply calls. In a stream, it is the next part of such a call."""

    index: int
    """The call's position among the reply's calls."""
    name: str | None
    """The function's name. In a stream, only a call's first part has it."""
    arguments: str
    """The arguments as JSON text."""


@dataclass(frozen=True, kw_only=True)
class Completion:
    """One generated choice. In a stream, it holds only what the choice has gained."""

    prompt_index: int
    """The index of the prompt or conversation that this choice continues."""
    index: int
    """The choice's number, from 0 to `n` - 1."""
    text: str
    token_ids: list[int]
    finish_reason: str | None = None
    """Why the choice ended: stop, length or tool_calls. Only a stream's last piece has one."""
    logprobs: list[TokenScore] | None = None
    prompt_logprobs: list[TokenScore] | None = None
    score: float | None = None
    """The choice's score in a beam search."""
    logits: NDArray[np.float32] | None = None
    prompt_logits: NDArray[np.float32] | None = None
    hidden_states: NDArray[np.float32] | None = None
    """[layers, new tokens, width]: the states that each new token was sampled from."""
    tool_calls: list[ToolCall] = field(default_factory=list)
