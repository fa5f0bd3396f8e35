"""Scores texts: turns them into requests for log-probabilities, and sums their results.

A request's last scored token is one of its `answers`, and not part of its prompt, so the model does
not compute that token. Texts that differ in nothing else share their requests.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from serve_app.errors import GenerationError, RequestError
from serve_app.protocol.input_processor import InputProcessor, Prompt
from serve_app.protocol.interventions import InterventionChecker, placed
from serve_app.protocol.messages import Output, Request, TokenScore
from serve_app.protocol.options import Options
from serve_app.protocol.perplexity import perplexity
from serve_app.protocol.residual import Change

MAX_SCORED_TOKENS = 131072

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Score:
    """A text's log-probability and perplexity, with the log-probability of each token."""

    logprob: float
    perplexity: float
    tokens: list[str]
    token_logprobs: list[float]
    is_greedy: bool
    """Whether every token was the model's first choice."""


@dataclass
class _Group:
    """Texts with the same context and interventions, which differ only in their last tokens."""

    stem: Tokens
    """The texts' tokens before the last."""
    changes: tuple[Change, ...]
    numbers: list[int] = field(default_factory=list)
    answers: dict[int, int] = field(default_factory=dict)
    """Maps each distinct last token to its place among the last request's answers."""


class Scorer:
    """Scores texts, each after its own context. `add` them all, run `groups`, and read `scores`.

    With an empty context, a text's first token is conditioned on the end-of-text token. A context
    and text that are more than one token longer than the model's context are scored in windows
    that advance by half their length. Of `options`, only READING_OPTIONS and `priority` matter.
    """

    def __init__(self, processor: InputProcessor, options: Options) -> None:
        self._processor = processor
        self._checker = InterventionChecker(processor.info)
        self._changes = self._checker.changes(options.interventions)
        options = options.for_reading().but(priority=options.priority, interventions=None)
        self._make = processor.maker(options.but(max_tokens=0, logprobs=1, seed=0))
        self._room = processor.room(options)
        self._contexts: dict[str | int, tuple[Prompt, Tokens]] = {}
        """Maps a context's text, or the id of its list, to that context and its tokens."""
        self._groups: dict[Tokens, dict[Hashable, _Group]] = {}
        """The groups of each context, by their stem and their own interventions."""
        self._places: list[int] = []
        """The place of each text's last token among its group's answers."""

    def context_tokens(self, context: Prompt) -> Tokens:
        """Return as many of a context's last tokens as can matter, tokenising it only once."""
        key = context if isinstance(context, str) else id(context)
        if key not in self._contexts:
            # One more than a window holds, so that a cut context never looks as if it had fitted.
            tokens = self._processor.last_tokens(context, self._room + 1, "context")
            end = self._processor.info.config.eos_token_id
            self._contexts[key] = context, tuple(tokens) or (end,)
        return self._contexts[key][1]

    def add(self, text: Prompt, context: Prompt = "", interventions: Any = None) -> None:
        """Check one text, whose number is the count of texts added before it.

        `interventions` are the text's own, and replace those of the options.
        """
        before = self.context_tokens(context)
        scored = self._processor.tokens(text, "text", MAX_SCORED_TOKENS)
        if not scored:
            raise RequestError("text", "is empty, so there is nothing to score")
        if len(scored) > MAX_SCORED_TOKENS:
            problem = f"has {len(scored)} tokens; the limit is {MAX_SCORED_TOKENS}"
            raise RequestError("text", problem)
        groups = self._groups.setdefault(before, {})
        stem = tuple(scored[:-1])
        changes = self._changes if interventions is None else self._checker.changes(interventions)
        own = None if interventions is None else tuple(map(_identity, changes))
        if (key := (stem, own)) not in groups:
            groups[key] = _Group(stem, self._placed(changes, len(before) + len(scored)))
        group = groups[key]
        group.numbers.append(len(self._places))
        self._places.append(group.answers.setdefault(scored[-1], len(group.answers)))

    def groups(self) -> Iterator[tuple[list[int], list[Request]]]:
        """Yield the numbers of the texts that share requests, and those requests, one a window.

        The groups of one context come next to each other, so that the engine computes it once.
        """
        for context, groups in self._groups.items():
            for group in groups.values():
                yield group.numbers, list(self._windows(context, group))

    def scores(
        self, requests: list[Request], outputs: Mapping[str, Output], numbers: Sequence[int]
    ) -> list[Score]:
        """Return the score of each text of one of `groups`. `outputs` are by request id."""
        scores = _token_scores(requests, outputs)
        shared = len(scores) - len(requests[-1].answers)
        stem = scores[:shared]
        places = (shared + self._places[number] for number in numbers)
        return [_total(self._processor, [*stem, scores[place]]) for place in places]

    def _windows(self, context: Tokens, group: _Group) -> Iterator[Request]:
        tokens = context + group.stem
        length = len(tokens) + 1
        size = length if length <= self._room + 1 else self._room
        stride = max(size // 2, 1)
        start = len(context)
        while start < length:
            end = min(max(size, start + stride), length)
            first = max(end - size, 0)
            yield replace(
                self._make(tokens[first : end - 1]),
                score_from=start - first,
                answers=tuple(group.answers) if end == length else (tokens[end - 1],),
                changes=group.changes,
            )
            start = end

    def _placed(self, changes: tuple[Change, ...], length: int) -> tuple[Change, ...]:
        """Return the changes for a context and text of `length` tokens, but for the last token."""
        if changes and length > self._room + 1:
            raise RequestError(
                "interventions",
                f"need a context and text of at most {self._room + 1} tokens together, since "
                "longer ones are scored in several windows",
            )
        kept = []
        for number, change in enumerate(placed(changes, length)):
            if (positions := change.positions) == (length - 1,):
                raise RequestError(
                    "interventions",
                    f"item {number}: position {length - 1} is the text's last token, whose state "
                    "affects no score. Positions count over the context and the text together",
                )
            if positions and length - 1 in positions:
                rows = [row for row, position in enumerate(positions) if position < length - 1]
                vectors = change.vectors[rows] if len(change.vectors) > 1 else change.vectors
                change = change._replace(
                    vectors=vectors, positions=tuple(positions[n] for n in rows)
                )
            kept.append(change)
        return tuple(kept)


def scoring_requests(
    processor: InputProcessor, text: Prompt, context: Prompt = "", options: Options | None = None
) -> list[Request]:
    """Return the requests that score one text, as `Scorer` makes them."""
    scorer = Scorer(processor, options or Options())
    scorer.add(text, context)
    [(_, requests)] = scorer.groups()
    return requests


def total_score(
    processor: InputProcessor, requests: list[Request], outputs: Mapping[str, Output]
) -> Score:
    """Return a text's score from its `scoring_requests`. `outputs` are by request id."""
    return _total(processor, _token_scores(requests, outputs))


def _identity(change: Change) -> Hashable:
    """Return a key for a change, whose vectors are one object wherever a call uses them."""
    return change.layer, change.kind, id(change.vectors), change.scale, change.positions


def _token_scores(requests: list[Request], outputs: Mapping[str, Output]) -> list[TokenScore]:
    scores = []
    for request in requests:
        output = outputs[request.id]
        if output.error:
            raise GenerationError(output.error)
        scores += output.prompt_scores or []
    return scores


def _total(processor: InputProcessor, scores: list[TokenScore]) -> Score:
    tokens, logprobs, tops = zip(*scores, strict=True)
    logprob = math.fsum(logprobs)
    return Score(
        logprob=logprob,
        perplexity=perplexity(logprob / len(scores)),
        tokens=list(map(processor.tokenizer.label, tokens)),
        token_logprobs=list(logprobs),
        is_greedy=all(own == top[0][1] for own, top in zip(logprobs, tops, strict=True)),
    )
