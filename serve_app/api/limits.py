"""How much one HTTP call may ask for. The limits of one prompt are the engine's."""

from collections.abc import Iterable, Sized

from serve_app.errors import RequestError
from serve_app.protocol.messages import Request
from serve_app.protocol.options import MAX_PROMPTS

MAX_CALL_SEQUENCES = 1024
MAX_CALL_TOKENS = MAX_PROMPTS * 2048
MAX_CALL_LOGPROBS = 2 * MAX_CALL_TOKENS


def check_count(field: str, prompts: Sized) -> None:
    if not 0 < len(prompts) <= MAX_PROMPTS:
        raise RequestError(field, f"must have 1 to {MAX_PROMPTS} items, not {len(prompts)}")


def within_limits(requests: Iterable[Request]) -> list[Request]:
    """Refuses at the first request that passes a limit, without making the rest."""
    accepted = []
    sequences = tokens = logprobs = 0
    for request in requests:
        options, prompt = request.options, len(request.prompt)
        sequences += options.branches
        tokens += request.most_tokens
        if options.logprobs is not None:
            scored = options.max_tokens + prompt - (request.score_from or prompt)
            logprobs += options.n * scored * (options.logprobs + 1)
        for field, total, limit, unit in (
            ("prompt", sequences, MAX_CALL_SEQUENCES, "sequences (prompts times choices or beams)"),
            ("prompt", tokens, MAX_CALL_TOKENS, "tokens (prompts plus the most they may generate)"),
            ("logprobs", logprobs, MAX_CALL_LOGPROBS, "log-probabilities"),
        ):
            if total > limit:
                raise RequestError(field, f"one call may ask for at most {limit} {unit}; split it")
        accepted.append(request)
    return accepted
