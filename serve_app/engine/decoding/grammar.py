"""Computes which tokens a grammar allows next: with llguidance, or directly for labels."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Protocol

from serve_app.errors import GenerationError
from serve_app.protocol.constraints.limits import LEXER_FUEL, explained
from serve_app.protocol.input_processor import InputProcessor
from serve_app.protocol.messages import Request
from serve_app.protocol.rules import token_mask

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_THREADS = 4
_REMEMBERED = 64
_LONGEST_TOKEN = 32
_BREAK = "\ud800"
"""A separator that no valid text contains, since it is a lone surrogate."""


class Cursor(Protocol):
    """Tracks one sequence's position in a grammar, and gives the mask of the tokens allowed next.

    Each call passes all the generated tokens, so the cursor can roll back after a rejected draft or
    a change of beam.
    """

    @property
    def fault(self) -> str:
        """The reason why the grammar cannot be followed any further, or an empty string."""

    def mask_after(self, tokens: list[int]) -> bytes | None:
        """Return the `token_mask` of the tokens that may follow the generated `tokens`.

        Returns None if `tokens` include an end token or violate the grammar, as draft tokens may.
        """


class LabelCursor:
    """A cursor that restricts the output to one of some labels, each in its usual tokenisation.

    A grammar would also allow " billing" as a lone space and then "bill" and "ing". The model has
    never seen such tokenisations, so its choice among them would mean little.
    """

    fault = ""

    def __init__(self, labels: list[list[int]], ends: Sequence[int], vocab_size: int) -> None:
        self._labels = labels
        self._ends = ends
        self._vocab_size = vocab_size

    def mask_after(self, tokens: list[int]) -> bytes | None:
        allowed: list[int] = []
        for label in self._labels:
            if label[: len(tokens)] == tokens:
                allowed += label[len(tokens) : len(tokens) + 1] or self._ends
        return token_mask(allowed, self._vocab_size) if allowed else None


class MatcherCursor:
    """Follows a grammar with llguidance."""

    def __init__(self, matcher: "LLMatcher", end_tokens: Sequence[int]) -> None:
        self._matcher = matcher
        self._ends = set(end_tokens)
        self._end, *self._other_ends = end_tokens
        self._read: list[int] = []

    @property
    def fault(self) -> str:
        return explained(self._matcher.get_error()).partition("\n")[0]

    def mask_after(self, tokens: list[int]) -> bytes | None:
        read = self._read
        matcher = self._matcher
        shared = min(len(read), len(tokens))
        if read[:shared] != tokens[:shared]:
            shared = next(place for place in range(shared) if read[place] != tokens[place])
        if shared < len(read):
            matcher.rollback(len(read) - shared)
            del read[shared:]
        if self._ends.isdisjoint(new := tokens[shared:]):
            read += new[: matcher.try_consume_tokens(new)]
        if len(read) < len(tokens) and not matcher.is_error():
            return None
        mask = matcher.compute_bitmask()
        return bytes(len(mask)) if matcher.is_error() else self._with_every_end(mask)

    def _with_every_end(self, mask: bytes) -> bytes:
        """Return the mask with all the model's end tokens allowed, if it allows the main end token.

        llguidance knows of only one end token, and a model may have several.
        """
        if not (self._other_ends and mask[self._end // 8] >> self._end % 8 & 1):
            return mask
        wider = bytearray(mask)
        for token in self._other_ends:
            wider[token // 8] |= 1 << token % 8
        return bytes(wider)


class Compiler:
    """Compiles and caches grammars on background threads, and makes each sequence's `Cursor`."""

    def __init__(self, processor: InputProcessor) -> None:
        self._processor = processor
        self._threads = ThreadPoolExecutor(_THREADS, "gptj-grammar")
        self._lock = threading.Lock()
        self._matcher = lru_cache(_REMEMBERED)(self._compile)

    def cursors(self, request: Request) -> Future[list[Cursor]]:
        return self._threads.submit(self._cursors, request)

    def _cursors(self, request: Request) -> list[Cursor]:
        info = self._processor.info
        branches = range(request.options.branches)
        cursors: list[Cursor]
        if isinstance(request.grammar, tuple):
            labels = list(map(self._tokenizer, request.grammar))
            cursors = [
                LabelCursor(labels, info.end_tokens, info.config.vocab_size) for _ in branches
            ]
        else:
            matcher = self._matcher(request.grammar)
            cursors = [MatcherCursor(matcher.deep_copy(), info.end_tokens) for _ in branches]
        if fault := cursors[0].fault:
            raise GenerationError(f"the grammar does not suit this model's tokens: {fault}")
        for index, delivered in request.progress.items():
            allowed = cursors[index].mask_after(list(delivered.token_ids))
            if allowed is None and not delivered.finished:
                raise GenerationError("the tokens to resume from do not follow the grammar")
        return cursors

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        with self._lock:
            vocabulary = self._vocabulary
        limits = LLParserLimits(verbose_errors=False, step_lexer_fuel=LEXER_FUEL)
        return LLMatcher(vocabulary, grammar, log_level=0, limits=limits)

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        return LLTokenizer(TokenizerWrapper(self._tokenizer))

    @cached_property
    def _tokenizer(self) -> "_GrammarTokenizer":
        return _GrammarTokenizer(self._processor)


class _GrammarTokenizer:
    """Our tokenizer in the form that llguidance takes.

    Each token's bytes come from our own detokenisation, so that the grammar checks exactly the text
    that the client gets.
    """

    bos_token_id = None

    def __init__(self, processor: InputProcessor) -> None:
        self._tokenizer = tokenizer = processor.tokenizer
        self.eos_token_id = processor.info.config.eos_token_id
        self.tokens = list(map(tokenizer.token_bytes, range(tokenizer.vocab_size)))
        self._textless = {*tokenizer.special, *tokenizer.padding_rows, *processor.info.end_tokens}
        self.special_token_ids = sorted(self._textless)
        self._ids = {data: n for n, data in enumerate(self.tokens) if n not in self._textless}

    def __call__(self, text: str) -> list[int]:
        """Tokenise text that the grammar forces, with no special tokens and no change to the text.

        Where the tokenizer would normalise the text, the longest matching tokens are taken instead.
        """
        pieces = self._tokenizer.break_special(text, _BREAK).split(_BREAK)
        tokens = [token for piece in pieces for token in self._tokenizer.encode(piece)]
        exact = self._tokenizer.spell(tokens) == text.encode()
        return tokens if exact and self._textless.isdisjoint(tokens) else self._greedily(text)

    def _greedily(self, text: str) -> list[int]:
        data = text.encode()
        tokens = []
        while data:
            starts = (data[:length] for length in range(min(len(data), _LONGEST_TOKEN), 0, -1))
            if (start := next(filter(self._ids.__contains__, starts), None)) is None:
                break
            tokens.append(self._ids[start])
            data = data[len(start) :]
        return tokens
