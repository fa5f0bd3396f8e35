"""The description of a dialect, which is the family of routes for one kind of client."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from fastapi import APIRouter

from serve_app.api.errors import HttpError
from serve_app.api.replies import sse


@dataclass(frozen=True)
class Dialect:
    """A dialect's routes, the format of its errors, and how the middleware treats its calls."""

    routers: Sequence[APIRouter]
    error_body: Callable[[HttpError], object]
    """Returns the JSON value that reports an error."""
    frame: Callable[[object], bytes] = sse
    """Encodes a value as a stream event. The middleware uses it for an error in mid-stream."""
    statuses: Mapping[int, int] = field(default_factory=dict)
    """Maps our HTTP status to the one that this dialect sends instead, such as 400 to 422."""
    needs_key: bool = True
    logged: bool = True
    """If false, calls are logged only at DEBUG level, and are left out of the metrics."""
