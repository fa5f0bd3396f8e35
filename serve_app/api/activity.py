"""The recent calls and the replicas' state, which GET /status reports."""

import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from typing_extensions import TypedDict

from serve_app.protocol.messages import EngineStats
from serve_app.protocol.model_info import ModelInfo

WINDOW_SECONDS = 60
_MOST_CALLS = 5000


class CallRecord(NamedTuple):
    """A finished HTTP call. No client chooses its strings, so they are safe as metric labels."""

    ended: float
    route: str
    status: int
    model: str
    """The served name of the model or adapter, or empty if the call submitted no request."""
    key: str
    """The API key's name, or empty if it has none."""
    prompt_tokens: int
    cached_tokens: int
    new_tokens: int
    first_token_seconds: float | None
    seconds: float


class Window(NamedTuple):
    """The calls that one ingress finished in the last `seconds` seconds."""

    calls: list[CallRecord]
    seconds: float


class RecentCalls:
    """Keeps an ingress's latest calls that ran the model or failed.

    Their number is limited to bound memory, so a busy ingress's window covers less than a minute.
    """

    def __init__(self) -> None:
        self._calls: deque[CallRecord] = deque(maxlen=_MOST_CALLS)
        self._started = time.time()

    def add(self, call: CallRecord) -> None:
        if call.model or call.status >= 400:
            self._calls.append(call)

    def window(self) -> Window:
        now = time.time()
        known_since = self._calls[0].ended if len(self._calls) == _MOST_CALLS else self._started
        since = max(now - WINDOW_SECONDS, known_since)
        return Window([call for call in self._calls if call.ended >= since], max(now - since, 1e-3))


class ReplicaStatus(NamedTuple):
    id: str
    path: str
    """A description of the replica's kernels, KV cache and batch size."""
    stats: EngineStats


class FleetStatus(NamedTuple):
    """The state of all the ingresses and replicas of one application."""

    info: ModelInfo | None
    """None until the weights have been prepared."""
    replicas: list[ReplicaStatus]
    windows: list[Window]
    prompts_in_flight: int


class Percentiles(TypedDict):
    p50: float
    p95: float


class Recent(TypedDict):
    """Rates, latencies and errors of the calls that ended in the last `seconds` seconds."""

    seconds: float
    requests: int
    requests_per_second: float
    prompt_tokens_per_second: float
    new_tokens_per_second: float
    cached_share: float | None
    first_token_seconds: Percentiles | None
    request_seconds: Percentiles | None
    errors: dict[int, int]
    """Maps an HTTP status to its number of calls. 499 means that the client disconnected."""


def summarise(windows: Sequence[Window]) -> Recent:
    """Combine the windows of all ingresses. Latencies count only the calls that succeeded."""
    calls = [call for window in windows for call in window.calls]
    answered = [call for call in calls if call.status < 400]
    prompt_tokens = sum(call.prompt_tokens for call in calls)
    cached_tokens = sum(call.cached_tokens for call in calls)

    def rate(field: str) -> float:
        totals = ((sum(getattr(call, field) for call in own), seconds) for own, seconds in windows)
        return float(sum(total / seconds for total, seconds in totals))

    return Recent(
        seconds=max(window.seconds for window in windows),
        requests=len(calls),
        requests_per_second=sum(len(own) / seconds for own, seconds in windows),
        prompt_tokens_per_second=rate("prompt_tokens"),
        new_tokens_per_second=rate("new_tokens"),
        cached_share=cached_tokens / prompt_tokens if prompt_tokens else None,
        first_token_seconds=_percentiles([call.first_token_seconds for call in answered]),
        request_seconds=_percentiles([call.seconds for call in answered]),
        errors=dict(sorted(Counter(call.status for call in calls if call.status >= 400).items())),
    )


def _percentiles(values: list[float | None]) -> Percentiles | None:
    if not (known := [value for value in values if value is not None]):
        return None
    p50, p95 = np.percentile(known, [50, 95]).tolist()
    return Percentiles(p50=p50, p95=p95)
