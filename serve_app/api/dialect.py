"""What the application needs to know of one family of routes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from fastapi import APIRouter

from serve_app.api.errors import HttpError
from serve_app.api.replies import sse


@dataclass(frozen=True)
class Dialect:
    routers: Sequence[APIRouter]
    error_body: Callable[[HttpError], object]
    frame: Callable[[object], bytes] = sse
    """One value of a stream, such as the error that ends it."""
    statuses: Mapping[int, int] = field(default_factory=dict)
    """Its own status for some of ours."""
    needs_key: bool = True
    logged: bool = True
