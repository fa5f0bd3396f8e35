"""What is meant for the user: lines, and errors that are shown without a traceback."""

import re
import sys
from collections.abc import Iterator, Sized
from contextlib import contextmanager


def say(line: object) -> None:
    print(line, file=sys.stderr, flush=True)


def first_line(error: BaseException) -> str:
    """Return the first line or sentence of another library's error, to quote in our own message."""
    return re.split(r"\n|\. ", str(error).strip())[0][:200] or type(error).__name__


class GptjError(Exception):
    """The base of every expected failure."""


class SettingsError(GptjError):
    """A setting is unknown, out of range, or impossible on this machine."""


class CheckpointError(GptjError):
    """Weights, a tokenizer or a soft prompt cannot be read or written."""


class OutageError(CheckpointError):
    """A download failed for a reason that may pass."""


class RequestError(GptjError):
    """A request is invalid. Each dialect may put its own name for `field` before `problem`."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


class StrictnessError(RequestError):
    """A refusal that a lenient server would not make."""


class GenerationError(GptjError):
    """The model failed on a valid request, for instance with NaN logits."""


class OverloadedError(GptjError):
    """The queue is full: the same request may succeed later."""


class UnavailableError(GptjError):
    """No replica could finish the request."""


class ModelReplacedError(UnavailableError):
    """An update has left an ingress with no replica of its model, and none to come."""


@contextmanager
def naming_item(index: int, items: Sized) -> Iterator[None]:
    """Adds which of several prompts a refusal is about."""
    try:
        yield
    except RequestError as error:
        if len(items) == 1 or error.field not in ("prompt", "input", "text", "max_tokens"):
            raise
        raise type(error)(error.field, f"{error.problem} (at index {index})") from None
