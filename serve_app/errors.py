"""The errors that are shown to users without a traceback, and helpers for messages to users."""

import re
import sys
from collections.abc import Iterator, Sized
from contextlib import contextmanager

_FIELDS_OF_ONE_PROMPT = (
    "prompt",
    "input",
    "text",
    "context",
    "max_tokens",
    "positions",
    "interventions",
)


def say(line: object) -> None:
    """Print a line for the user on standard error."""
    print(line, file=sys.stderr, flush=True)


def first_line(error: BaseException) -> str:
    """Return the first line or sentence of another library's error, to quote in our own message."""
    return re.split(r"\n|\. ", str(error).strip())[0][:200] or type(error).__name__


class GptjError(Exception):
    """The base class of every expected failure."""


class SettingsError(GptjError):
    """A setting is unknown, out of range, or impossible on this machine."""


class CheckpointError(GptjError):
    """Weights, a tokenizer or a soft prompt cannot be read or written."""


class OutageError(CheckpointError):
    """A download failed for a reason that may pass."""


class RequestError(GptjError):
    """A request is invalid.

    `field` is kept apart from `problem` so that each HTTP dialect can use its own name for the
    field.
    """

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


class TooLongError(RequestError):
    """A prompt, with the tokens that it may generate, does not fit the context or the KV cache."""


class StrictnessError(TooLongError):
    """A request is too long, but a server started with `lenient=true` would shorten it."""


class GenerationError(GptjError):
    """The model failed on a valid request, for instance with NaN logits."""


class OverloadedError(GptjError):
    """The server's queue is full. The same request may succeed later."""


class UnavailableError(GptjError):
    """No replica could finish the request."""


class ModelReplacedError(UnavailableError):
    """An update has replaced an ingress's model, so that ingress will get no more replicas."""


@contextmanager
def naming_item(index: int, items: Sized) -> Iterator[None]:
    """Add `index` to a RequestError about one prompt, if `items` holds several prompts."""
    try:
        yield
    except RequestError as error:
        if len(items) == 1 or error.field not in _FIELDS_OF_ONE_PROMPT:
            raise
        raise type(error)(error.field, f"{error.problem} (at index {index})") from None
