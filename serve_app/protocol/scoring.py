"""Scores a text: splits it into requests for prompt log-probabilities, and sums their results."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from serve_app.errors import GenerationError, RequestError
from serve_app.protocol.input_processor import InputProcessor, Prompt
from serve_app.protocol.messages import Output, Request
from serve_app.protocol.options import Options
from serve_app.protocol.perplexity import perplexity

MAX_SCORED_TOKENS = 131072


@dataclass(frozen=True)
class Score:
    """A text's log-probability and perplexity, with the log-probability of each token."""

    logprob: float
    perplexity: float
    tokens: list[str]
    token_logprobs: list[float]
    is_greedy: bool
    """Whether every token was the model's first choice."""


def scoring_requests(
    processor: InputProcessor, text: Prompt, context: Prompt = "", options: Options | None = None
) -> list[Request]:
    """Return requests that score each token of `text` once, conditioned on `context`.

    With an empty `context`, the first token is conditioned on the end-of-text token.

    A text that does not fit the model's context is scored in windows that advance by half their
    length. Of `options`, only `adapter`, `soft_prompt`, `attention_window`, `prefix_lm` and
    `priority` matter.
    """
    options = (options or Options()).but(max_tokens=0, min_tokens=0, logprobs=1)
    given = processor.tokens(context, "context", MAX_SCORED_TOKENS)
    scored = processor.tokens(text, "text", MAX_SCORED_TOKENS)
    if not scored:
        raise RequestError("text", "is empty, so there is nothing to score")
    if len(scored) > MAX_SCORED_TOKENS:
        raise RequestError("text", f"has {len(scored)} tokens; the limit is {MAX_SCORED_TOKENS}")
    tokens = (given or [processor.info.config.eos_token_id]) + scored
    room = processor.room(options)
    stride = max(room // 2, 1)
    requests = []
    start = len(tokens) - len(scored)
    while start < len(tokens):
        end = min(max(room, start + stride), len(tokens))
        first = max(end - room, 0)
        requests.append(processor.request(tokens[first:end], options, score_from=start - first))
        start = end
    return requests


def total_score(
    processor: InputProcessor, requests: list[Request], answers: Mapping[str, Output]
) -> Score:
    """Return a text's score from its `scoring_requests`. `answers` has their outputs by id."""
    scores = []
    for request in requests:
        answer = answers[request.id]
        if answer.error:
            raise GenerationError(answer.error)
        scores += answer.prompt_scores or []
    logprob = math.fsum(score.logprob for score in scores)
    return Score(
        logprob=logprob,
        perplexity=perplexity(logprob / len(scores)),
        tokens=[processor.tokenizer.label(score.token) for score in scores],
        token_logprobs=[score.logprob for score in scores],
        is_greedy=all(score.logprob == score.top[0][1] for score in scores),
    )
