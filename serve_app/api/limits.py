"""The limits on one HTTP call as a whole. `InputProcessor` checks each prompt's own limits."""

from collections.abc import Iterable
from dataclasses import replace

from serve_app.errors import RequestError
from serve_app.protocol.messages import Request
from serve_app.protocol.options import MAX_PROMPTS

MAX_CALL_SEQUENCES = 1024
MAX_CALL_TOKENS = MAX_PROMPTS * 2048
MAX_CALL_LOGPROBS = 2 * MAX_CALL_TOKENS


class CallTooLargeError(RequestError):
    """A call is over a limit that its prompts might keep to if they were sent in several calls."""


def within_limits(
    requests: Iterable[Request],
    most_sequences: int = MAX_CALL_SEQUENCES,
    *,
    may_shorten: bool = True,
) -> list[Request]:
    """Return the requests as a list, or raise RequestError if together they exceed a limit.

    `requests` may be lazy: it is read no further than the first request over a limit. With
    `may_shorten`, requests that came with no `max_tokens` share equally what the limits leave.
    """
    accepted = []
    sequences = tokens = logprobs = logprobs_per_step = 0
    for request in requests:
        options = request.options
        prompt = len(request.prompt)
        new = _least_tokens(request) if may_shorten else options.max_tokens
        sequences += options.branches
        tokens += prompt + options.branches * new
        if options.logprobs is not None:
            width = options.n * (options.logprobs + 1)
            logprobs += width * (new + prompt - (request.score_from or prompt))
            logprobs_per_step += width
        for field, total, limit, unit in (
            ("prompt", sequences, most_sequences, "sequences (prompts times choices or beams)"),
            ("prompt", tokens, MAX_CALL_TOKENS, "tokens (prompts plus the most they may generate)"),
            ("logprobs", logprobs, MAX_CALL_LOGPROBS, "log-probabilities"),
        ):
            if total > limit:
                problem = f"one call may ask for at most {limit} {unit}; send several smaller calls"
                raise CallTooLargeError(field, problem)
        accepted.append(request)
    if not may_shorten:
        return accepted
    spare = min(
        (MAX_CALL_TOKENS - tokens) // max(sequences, 1),
        (MAX_CALL_LOGPROBS - logprobs) // max(logprobs_per_step, 1),
    )
    return [_no_longer_than(request, _least_tokens(request) + spare) for request in accepted]


def _least_tokens(request: Request) -> int:
    """Return the number of new tokens that the request must be allowed to generate."""
    options = request.options
    return max(options.min_tokens, 1) if request.open_ended else options.max_tokens


def _no_longer_than(request: Request, new_tokens: int) -> Request:
    if request.options.max_tokens <= new_tokens:
        return request
    return replace(request, options=request.options.but(max_tokens=new_tokens))
