"""The token counts and timing of one HTTP call, for its reply, its log line and the metrics."""

import time
from dataclasses import dataclass, field

from serve_app.protocol.messages import Output


@dataclass
class CallUsage:
    """Running totals over all of a call's requests. Times are from `time.monotonic`."""

    started_at: float = field(default_factory=time.monotonic)
    submitted_at: float = 0.0
    accepted: bool = False
    """True once the engine client has accepted the call's requests."""
    prompt_tokens: int = 0
    new_tokens: int = 0
    first_token_seconds: float | None = None
    """The time from the call's arrival to its first new token, or None if it has none yet."""
    _cached_by_request: dict[str, int] = field(default_factory=dict)

    @property
    def cached_tokens(self) -> int:
        """The number of prompt tokens that came from the prefix cache."""
        return sum(self._cached_by_request.values())

    @property
    def seconds(self) -> float:
        """The time since the call arrived."""
        return time.monotonic() - self.started_at

    def add(self, output: Output) -> None:
        self.new_tokens += len(output.token_ids)
        if output.cached_tokens:  # Every choice of a request reports the same cached prompt.
            self._cached_by_request[output.request_id] = output.cached_tokens
        if output.token_ids and self.first_token_seconds is None:
            self.first_token_seconds = self.seconds
        if output.first_token_seconds is not None:
            # An unstreamed request's tokens all arrive together, so only the engine can time it.
            reported = self.submitted_at - self.started_at + output.first_token_seconds
            self.first_token_seconds = min(reported, self.first_token_seconds or reported)
