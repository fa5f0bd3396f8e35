"""The requests that go into an engine, and the outputs and figures that come out."""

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
from serve_app.protocol.rules import BadWords, Biases

FinishReason = Literal["stop", "length", "error"]
Grammar = str | tuple[str, ...]
"""A checked grammar as llguidance reads it, or the labels to choose among."""
EXPECTED_TOKENS = 256
"""What an open-ended request is taken to have left, when load is measured."""


class TokenScore(NamedTuple):
    """Under the model's own distribution, before temperature, penalties and masks."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]
    """The `logprobs` likeliest tokens, best first."""


@dataclass(kw_only=True)
class Output:
    """What one choice gained since its last output. Merged together, they are the whole choice."""

    request_id: str
    index: int = 0
    token_ids: list[int] = field(default_factory=list)
    """Includes the end token and a stop string's tokens, which `text` does not."""
    text: str = ""
    scores: list[TokenScore] = field(default_factory=list)
    """One for each of `token_ids`, if `logprobs` was given."""
    prompt_scores: list[TokenScore] | None = None
    """For the prompt from `score_from` on, in each choice's first output."""
    finish_reason: FinishReason | None = None
    error: str | None = None
    """With the finish reason "error", which ends every choice of the request."""
    error_field: str | None = None
    """The option that caused the error, if the request is at fault and not the server."""
    beam_score: float | None = None
    cached_tokens: int = 0
    """Prompt tokens that were not computed again, in a choice's last output."""
    first_token_seconds: float | None = None
    """From when the request was submitted, in a choice's last output."""
    queue_seconds: float | None = None
    """The part of that before its first step."""
    token_seconds: float | None = None
    """Likewise the mean time between its later tokens."""
    prompt_logits: NDArray[np.float32] | None = None
    logits: NDArray[np.float32] | None = None
    """With `prompt_logits`, in a choice's last output, if the request asked."""
    pooled: NDArray[np.float32] | None = None
    """The prompt's pooled final hidden states, for a request with `pooling`."""

    def absorb(self, later: "Output") -> None:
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


def merge_outputs(outputs: Iterable[Output]) -> list[Output]:
    """One new output for each choice, in order of first appearance."""
    merged: dict[tuple[str, int], Output] = {}
    for output in outputs:
        key = (output.request_id, output.index)
        if key not in merged:
            merged[key] = Output(request_id=output.request_id, index=output.index)
        merged[key].absorb(output)
    return list(merged.values())


class Delivered(NamedTuple):
    """What the caller already has of one choice."""

    token_ids: tuple[int, ...]
    finished: bool
    logprob: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Request:
    """One checked prompt, as `InputProcessor` makes it.

    It ends with a finishing output for each of its `options.n` choices, or with one error output.
    Unless it streams, those are its only outputs, and they come in the same step.
    """

    id: str
    prompt: tuple[int, ...]
    options: Options
    """With the seed drawn, the soft prompt named and the engine's defaults filled in."""
    soft_tokens: int = 0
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
    """The same for the requests of one call, which have one share of the engine between them."""
    key_id: str = ""
    """Which API key sent it. Each key has its own prefix cache and its own order of priority."""
    stream: bool = False
    score_from: int | None = None
    """The first prompt token to score, at least 1."""
    return_logits: bool = False
    pooling: PoolingMode | None = None
    may_shorten: bool = False
    """Whether `max_tokens` is lowered to what the KV cache holds, in place of a refusal."""
    open_ended: bool = False
    """Its sender gave no `max_tokens`, so the one that it has says little about its length."""
    drops_space: bool = False
    """Each of its labels was given a space in front, which is no part of the text."""
    progress: dict[int, Delivered] = field(default_factory=dict)

    def expected_tokens(self, generated: int = 0) -> int:
        """How many more tokens a sequence that has this many counts for, in autoscaling."""
        left = self.options.max_tokens - generated
        return min(left, EXPECTED_TOKENS) if self.open_ended else left

    @property
    def expected_load(self) -> int:
        return len(self.prompt) + self.options.branches * self.expected_tokens()

    def after(self, delivered: Iterable[Output]) -> Self:
        """The request that makes any engine carry on from these outputs, with no gap or repeat."""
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
    """Prompt tokens still to read, and the most that may still be generated."""
    batch_size: int
    """Sequences in the last step."""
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
