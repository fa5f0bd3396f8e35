"""The state of one request inside the engine, from its arrival to its last token."""

import time
from dataclasses import dataclass, field
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.engine.decoding.beams import BeamSearch
from serve_app.engine.decoding.choices import Choice, best_choices, unfinished_choices
from serve_app.engine.decoding.detokenizer import Detokenizer
from serve_app.engine.decoding.grammar import Cursor
from serve_app.engine.sampling.params import sampling_params
from serve_app.engine.scheduling.sequences import Sequence
from serve_app.model.adapters.weights import NO_ADAPTER
from serve_app.protocol.heads import PoolingMode, pooling_weights
from serve_app.protocol.input_processor import InputProcessor
from serve_app.protocol.messages import Output, Request, TokenScore

SOFT_TOKEN = 0
"""The token id that stands in for each soft prompt embedding.

The request's `cache_salt` keeps such blocks apart from those that hold the real token.
"""


class MaskKey(NamedTuple):
    """Identifies a grammar mask by its choice or beam, and the draft tokens that it follows."""

    branch: int
    draft: tuple[int, ...]


Masks = dict[MaskKey, bytes | None]
"""A request's grammar masks for one step. None leaves its row unmasked."""


class _PromptReader:
    """Tracks the prompt positions whose hidden states are still needed, during chunked prefill."""

    unread = range(0)
    """The positions whose hidden states have not been scheduled yet."""

    def take_until(self, end: int) -> range:
        """Remove and return the unread positions below `end`, for the step that computes them."""
        count = max(end - self.unread.start, 0)
        taken = self.unread[:count]
        self.unread = self.unread[count:]
        return taken


class PromptPooling(_PromptReader):
    """The weighted sum of a prompt's final hidden states, for an embedding or a classifier."""

    def __init__(self, request: Request, mode: PoolingMode, width: int) -> None:
        first, self._weights = pooling_weights(mode, len(request.prompt))
        self._start = request.soft_tokens + first
        self.unread = range(self._start, self._start + len(self._weights))
        self.total = np.zeros(width)
        """The sum so far. It is float64, so that chunking does not change the float32 result."""

    def weights(self, positions: range) -> NDArray[np.float64]:
        return self._weights[positions.start - self._start : positions.stop - self._start]


class PromptScores(_PromptReader):
    """Collects the log-probabilities and logits of a prompt's tokens, if the request wants them."""

    def __init__(self, request: Request, vocab_size: int) -> None:
        self._request = request
        offset = request.soft_tokens
        self.scores: list[TokenScore] = []
        self.logits: NDArray[np.float32] | None = None
        if request.return_logits:
            self.logits = np.empty((len(request.prompt), vocab_size), np.float32)
            self.unread = range(offset, offset + len(request.prompt))
        elif request.score_from is not None:
            self.unread = range(offset + request.score_from - 1, offset + len(request.prompt) - 1)

    def target(self, position: int) -> int:
        """Return the token to score at `position`, which is the prompt's next token.

        The last position has no next token, so its own token is returned, and `add` discards that
        score.
        """
        prompt = self._request.prompt
        return prompt[min(position - self._request.soft_tokens + 1, len(prompt) - 1)]

    def add(self, position: int, score: TokenScore, logits: NDArray[np.float32] | None) -> None:
        request = self._request
        index = position - request.soft_tokens
        if request.score_from is not None and request.score_from <= index + 1 < len(request.prompt):
            self.scores.append(score)
        if self.logits is not None:
            self.logits[index] = logits


@dataclass(slots=True)
class SchedulingState:
    """A request's scheduling status. Only the scheduler changes it."""

    forked: bool = False
    """Whether the choices or beams share the prompt's KV yet. Until then, the first computes it."""
    decode_rows: list[int] = field(default_factory=list)
    """The sequences' rows in the `SequenceTable` while the request decodes, and else empty."""
    cached_tokens: int = 0
    """The number of prompt tokens taken from the prefix cache before any preemption."""
    preempted: bool = False
    """Whether the request has ever been preempted."""
    finished: bool = False


@dataclass(slots=True)
class MaskState:
    """A request's grammar masks for its next step. Only `GrammarMasks` changes them."""

    masks: Masks = field(default_factory=dict)
    masks_first: bool = False
    """Whether the masks are computed before the request joins a step, and not during the step."""
    sits_out: bool = False
    """Whether the scheduler must skip the request, because its masks are not ready."""


class Timing:
    """A request's queue time and token latencies, counted from its arrival in the engine."""

    def __init__(self) -> None:
        self.arrival = time.monotonic()
        self._queue_seconds: float | None = None
        self.first_token_seconds: float | None = None

    def note_scheduled(self) -> None:
        if self._queue_seconds is None:
            self._queue_seconds = time.monotonic() - self.arrival

    def note_first_token(self) -> None:
        self.first_token_seconds = time.monotonic() - self.arrival

    def report(self, output: Output, generated: int) -> None:
        """Write the queue time and token latencies into a choice's last output.

        `generated` is the number of tokens generated by this engine, without any from before a
        resume.
        """
        output.queue_seconds = self._queue_seconds
        output.first_token_seconds = self.first_token_seconds
        if generated > 1:
            decoding = time.monotonic() - self.arrival - (self.first_token_seconds or 0)
            output.token_seconds = decoding / (generated - 1)


class RequestState:
    """A request inside the engine: its sequences, which share its prompt, and its progress.

    The attributes are computed once from the request, and are final. The mutable state is inside
    `scheduling`, `masking`, `timing`, `prompt_scores`, `pooling` and the sequences. A "branch" is
    one of the request's choices or beams. Positions count from the start of the soft prompt, if
    there is one.
    """

    def __init__(
        self,
        request: Request,
        processor: InputProcessor,
        cursors: list[Cursor],
        adapter_slot: int = NO_ADAPTER,
    ) -> None:
        options = request.options
        self.request: Final = request
        self.options: Final = options
        self.cursors: Final = cursors
        """A grammar cursor for each branch, or none if the request has no grammar."""
        self.adapter_slot: Final = adapter_slot
        self.branches: Final = options.branches
        self.padding_stops: Final = _padding_among(options.stop_token_ids, processor)
        """The stop tokens whose ids are vocabulary padding, which the sampler must not mask."""
        self.sampling_params: Final = sampling_params(
            options, request, unmasks=bool(self.padding_stops)
        )
        self.prompt_end: Final = request.soft_tokens + len(request.prompt)
        self.max_length: Final = self.prompt_end + options.max_tokens
        self.fork_point: Final = self.prompt_end - 1
        """The position at which the branches stop sharing KV.

        Each branch computes the last prompt token itself, and so has logits of its own.
        """
        self.window: Final = options.attention_window or 0
        self.bidirectional: Final = _bidirectional_length(request)
        self.cache_salt: Final = None if options.prefix_lm else _cache_salt(request)
        """The seed of the request's block hashes, or None if it cannot use the prefix cache."""

        self.scheduling: Final = SchedulingState()
        self.masking: Final = MaskState()
        self.timing: Final = Timing()
        self.prompt_scores: Final = PromptScores(request, processor.info.config.vocab_size)
        width = processor.info.config.width
        self.pooling: Final = (
            PromptPooling(request, request.pooling, width) if request.pooling else None
        )

        detokenizer = Detokenizer(request, processor.tokenizer, processor.info.end_tokens)
        self.beam_search: Final = BeamSearch(detokenizer) if options.num_beams > 1 else None
        self._choices = [] if self.beam_search else unfinished_choices(detokenizer)
        self.sequences: Final = self._new_sequences()
        """The unfinished sequences."""

    def _new_sequences(self) -> list[Sequence]:
        prompt = [SOFT_TOKEN] * self.request.soft_tokens + list(self.request.prompt)
        if self.beam_search:
            return [Sequence(self, index, list(prompt), None) for index in range(self.branches)]
        return [
            Sequence(self, choice.index, [*prompt, *choice.delivered], choice)
            for choice in self._choices
        ]

    @property
    def cacheable(self) -> int:
        """The number of leading positions that may go into the prefix cache."""
        if self.cache_salt is None:
            return 0
        # A beam's own blocks are overwritten whenever it continues another beam.
        return self.fork_point if self.beam_search else self.max_length

    @property
    def reusable(self) -> int:
        """The number of leading tokens that may come from the prefix cache.

        The cache holds no hidden states, so positions that are scored or pooled must be computed.
        """
        last = self.fork_point if len(self.sequences) > 1 else len(self.sequences[0].tokens) - 1
        unread = (self.pooling or self.prompt_scores).unread
        return min(last, unread.start) if unread else last

    @property
    def outstanding_tokens(self) -> int:
        """The number of prompt tokens left to compute, plus the new tokens still expected."""
        prompt = max(self.prompt_end - self.sequences[0].computed, 0)
        generated = (len(sequence.tokens) - self.prompt_end for sequence in self.sequences)
        return prompt + sum(map(self.request.expected_tokens, generated))

    @property
    def blocks_held(self) -> int:
        """The number of distinct KV blocks that the sequences hold, without the padding block."""
        return sum(map(bool, {block for sequence in self.sequences for block in sequence.blocks}))

    def final_outputs(self) -> list[Output]:
        """Return all the outputs of a finished request that does not stream."""
        choices = self._choices
        if self.beam_search:
            choices = self.beam_search.best_choices()
        elif self.options.ranked:
            choices = best_choices(choices, self.options.n)
        if self.options.ranked:
            for rank, choice in enumerate(choices):
                choice.index = rank
            choices = [choice for choice in choices if choice.index not in self.request.progress]
        return [self.take_output(choice) for choice in choices]

    def take_output(self, choice: Choice) -> Output:
        """Return a choice's unsent tokens and text as an `Output`, and mark them as sent.

        The first output also carries the prompt's scores, and the last the request's totals.
        """
        is_first = not (choice.has_sent or choice.is_resumed)
        output = choice.take_output()
        if is_first and self.request.score_from is not None:
            output.prompt_scores = self.prompt_scores.scores
        if output.finish_reason:
            self._add_totals(output, choice.text_state.tokens - len(choice.delivered))
        return output

    def _add_totals(self, output: Output, generated: int) -> None:
        output.cached_tokens = self.scheduling.cached_tokens
        self.timing.report(output, generated)
        if self.pooling:
            output.pooled = self.pooling.total.astype(np.float32)
        output.prompt_logits = logits = self.prompt_scores.logits
        if logits is not None and output.logits is None:
            output.logits = np.empty((0, logits.shape[1]), np.float32)


def _bidirectional_length(request: Request) -> int:
    """Return the number of leading positions that attend in both directions, for `prefix_lm`.

    Prompt tokens whose log-probabilities are wanted stay causal, or the position that predicts a
    token could see it.
    """
    if not request.options.prefix_lm:
        return 0
    return request.soft_tokens + min(request.score_from or len(request.prompt), len(request.prompt))


def _cache_salt(request: Request) -> bytes:
    """Return the seed of a request's block hashes: its soft prompt, window, adapter and API key.

    The first three change the KV of the same tokens. The API key is included because a prefix cache
    hit shows in `cached_tokens` and in the time taken. A shared cache would thus let one client
    test guesses at another client's prompts.
    """
    options = request.options
    adapter = request.adapter.version if request.adapter else None
    window = options.attention_window or 0
    return repr((options.soft_prompt, window, adapter, request.key_id)).encode()


def _padding_among(tokens: tuple[int, ...], processor: InputProcessor) -> list[int]:
    return sorted(set(tokens).intersection(processor.tokenizer.padding_rows)) if tokens else []
