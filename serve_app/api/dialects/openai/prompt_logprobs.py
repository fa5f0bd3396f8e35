"""Formats a prompt's scores as vLLM's `prompt_logprobs`."""

from collections.abc import Sequence

from typing_extensions import TypedDict

from serve_app.protocol.messages import TokenScore
from serve_app.protocol.tokenizer import Tokenizer


class RankedToken(TypedDict):
    logprob: float
    rank: int | None
    """1 for the likeliest token. None for a prompt token that is not among the alternatives."""
    decoded_token: str


PromptLogprobs = list[dict[str, RankedToken] | None]


def prompt_logprobs(tokenizer: Tokenizer, scores: Sequence[TokenScore], top: int) -> PromptLogprobs:
    """Return an entry for each prompt token. The first is None, since nothing predicts it.

    Each other entry maps token ids to scores: the prompt's own token, and then the `top` likeliest.
    """
    table: PromptLogprobs = [None]
    for score in scores:
        ranks = {token: rank for rank, (token, _) in enumerate(score.top, 1)}
        logprobs = {score.token: score.logprob} | dict(score.top[:top])
        table.append(
            {
                str(token): RankedToken(
                    logprob=logprob, rank=ranks.get(token), decoded_token=tokenizer.label(token)
                )
                for token, logprob in logprobs.items()
            }
        )
    return table
