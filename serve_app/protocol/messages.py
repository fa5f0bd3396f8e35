"""The requests that go into an engine, and the outputs and statistics that come out."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from serve_app.protocol.chain import Chain
from serve_app.protocol.constraints.forms import Constraint
from serve_app.protocol.heads import PoolingMode
from serve_app.protocol.model_info import AdapterInfo
from serve_app.protocol.options import Options
from serve_app.protocol.residual import Change, LensTokens, Reading
from serve_app.protocol.rules import BadWords, Biases

FinishReason = Literal["stop", "length", "error"]
Grammar = str | tuple[str, ...]
"""A checked grammar in llguidance's format, or the labels to choose among."""
EXPECTED_TOKENS = 256
"""The most new tokens that a request with no `max_tokens` counts for in the measure of load."""


class TokenScore(NamedTuple):
    """A token's log-probability under the model itself, before temperature, penalties and masks."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]
    """The `logprobs` likeliest tokens with their log-probabilities, best first."""

    def with_top(self, count: int) -> "TokenScore":
        """Return this score with at most `count` alternatives."""
        return self if len(self.top) <= count else self._replace(top=self.top[:count])


@dataclass(kw_only=True)
class Output:
    """The tokens and text that one choice has generated since its previous output.

    `merge_outputs` joins a choice's outputs into one.
    """

    request_id: str
    index: int = 0
    token_ids: list[int] = field(default_factory=list)
    """The new tokens. Unlike `text`, they include the end token and a stop string's tokens."""
    text: str = ""
    scores: list[TokenScore] = field(default_factory=list)
    """The score of each of `token_ids`, if `logprobs` was given."""
    prompt_scores: list[TokenScore] | None = None
    """The scores of the prompt's tokens from `score_from` on, and then of each of `answers`.

    Set in a choice's first output.
    """
    finish_reason: FinishReason | None = None
    error: str | None = None
    """The message for the finish reason "error", which ends all the request's choices."""
    error_field: str | None = None
    """The option that caused the error, if the request is at fault and not the server."""
    beam_score: float | None = None
    cached_tokens: int = 0
    """The number of prompt tokens taken from the prefix cache. Set in a choice's last output."""
    first_token_seconds: float | None = None
    """The time from the request's submission to its first token. Set in a choice's last output."""
    queue_seconds: float | None = None
    """The time from the request's submission to its first step. Set in a choice's last output."""
    token_seconds: float | None = None
    """The mean time between tokens after the first. Set in a choice's last output."""
    prompt_logits: NDArray[np.float32] | None = None
    """The logits at each prompt position. Set in a choice's last output, with `return_logits`."""
    logits: NDArray[np.float32] | None = None
    """The logits that each new token was sampled from. Set whenever `prompt_logits` is."""
    pooled: NDArray[np.float32] | None = None
    """The prompt's pooled final hidden states, for a request with `pooling`."""
    prompt_states: NDArray[np.float32] | None = None
    """[layers, positions, width]: the prompt's states that `reading` names. In the last output."""
    new_states: NDArray[np.float32] | None = None
    """[layers, new tokens, width]: the states that the new tokens were sampled from."""
    lens: LensTokens | None = None
    """What `reading.lens` asks for, in place of `prompt_states`."""

    def absorb(self, later: "Output") -> None:
        """Append a later output of the same choice to this output, in place."""
        self.token_ids += later.token_ids
        self.text += later.text
        self.scores += later.scores
        if self.prompt_scores is None:
            self.prompt_scores = later.prompt_scores
        self.finish_reason = later.finish_reason
        self.error = later.error
        self.error_field = later.error_field
        self.beam_score = later.beam_score
        self.cached_tokens = later.cached_tokens
        self.first_token_seconds = later.first_token_seconds
        self.queue_seconds = later.queue_seconds
        self.token_seconds = later.token_seconds
        self.prompt_logits = later.prompt_logits
        self.logits = later.logits
        self.pooled = later.pooled
        self.prompt_states = later.prompt_states
        self.new_states = later.new_states
        self.lens = later.lens


def merge_outputs(outputs: Iterable[Output]) -> list[Output]:
    """Return one new, merged output for each choice, in order of first appearance."""
    merged: dict[tuple[str, int], Output] = {}
    for output in outputs:
        key = (output.request_id, output.index)
        if key not in merged:
            merged[key] = Output(request_id=output.request_id, index=output.index)
        merged[key].absorb(output)
    return list(merged.values())


class Delivered(NamedTuple):
    """The tokens of one choice that the caller has already received.

    A request that moves to another replica resumes after them.
    """

    token_ids: tuple[int, ...]
    finished: bool
    logprob: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Request:
    """One tokenised prompt with its checked options, as `InputProcessor` makes it.

    A request ends with a finishing output for each of its `options.n` choices, or with one error
    output. Unless it streams, those are its only outputs, and they come in the same step.
    """

    id: str
    prompt: tuple[int, ...]
    options: Options
    """The options, with the seed drawn, the soft prompt named and the defaults filled in."""
    soft_tokens: int = 0
    """The length of the soft prompt that goes before `prompt`, or 0."""
    adapter: AdapterInfo | None = None
    biases: Biases | None = None
    bad_words: BadWords | None = None
    allowed: bytes | None = None
    """The `token_mask` of `allowed_token_ids`."""
    grammar: Grammar | None = None
    pending_constraint: Constraint | None = None
    """A constraint that an ingress has yet to compile into `grammar`. No engine ever sees one."""
    chain: Chain | None = None
    group_id: str | None = None
    """The id of the call. A call's requests take their turns in the engine's queue as one."""
    key_id: str = ""
    """The API key that sent the request. Each key has its own prefix cache and priorities."""
    stream: bool = False
    score_from: int | None = None
    """The index of the first prompt token to score, which is at least 1."""
    answers: tuple[int, ...] = ()
    """Candidates for the token after the prompt, all scored from the prompt's last position.

    They need `max_tokens` of 0, and a `score_from`, which may be the prompt's length.
    """
    changes: tuple[Change, ...] = ()
    """The interventions on the residual stream, in the order in which they apply."""
    reading: Reading | None = None
    """The hidden states to return. A request with any does not stream."""
    return_logits: bool = False
    pooling: PoolingMode | None = None
    may_shorten: bool = False
    """Whether to lower `max_tokens` to what the KV cache holds, rather than refuse the request."""
    open_ended: bool = False
    """Whether the caller gave no `max_tokens`, so that the limit says little about the length."""
    drops_space: bool = False
    """Whether a space was put before each `choice` label, which the output text must omit."""
    progress: dict[int, Delivered] = field(default_factory=dict)
    """Maps a choice's index to what was delivered before the request was resumed."""

    @property
    def unfinished_choices(self) -> int:
        """The number of choices still to run: `n`, less any that ended before it was resumed."""
        return self.options.n - sum(choice.finished for choice in self.progress.values())

    def expected_tokens(self, generated: int = 0) -> int:
        """Return how many more tokens to expect after `generated`, as a measure of load."""
        left = self.options.max_tokens - generated
        return min(left, EXPECTED_TOKENS) if self.open_ended else left

    @property
    def expected_load(self) -> int:
        """The number of prompt tokens, plus the new tokens expected of all choices or beams."""
        return len(self.prompt) + self.options.branches * self.expected_tokens()

    def after(self, delivered: Iterable[Output]) -> Self:
        """Return a copy that resumes after the `delivered` outputs, with no gap or repeat."""
        progress = dict(self.progress)
        for output in merge_outputs(delivered):
            earlier = progress.get(output.index, Delivered((), finished=False))
            progress[output.index] = Delivered(
                (*earlier.token_ids, *output.token_ids),
                output.finish_reason is not None,
                earlier.logprob + sum(score.logprob for score in output.scores),
            )
        return replace(self, progress=progress)


@dataclass(frozen=True, kw_only=True)
class EngineStats:
    """An engine's gauges and counters, for the metrics and the autoscaler."""

    waiting: int
    running: int
    outstanding_tokens: int
    """The number of prompt tokens left to compute, plus the new tokens still expected."""
    batch_size: int
    """The number of sequences in the latest step, or 0 if the engine is idle."""
    kv_blocks: int
    kv_blocks_used: int

    # Totals since the start.
    preemptions: int
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
