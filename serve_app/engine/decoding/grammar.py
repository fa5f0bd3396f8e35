"""Which tokens a grammar allows next. llguidance does the parsing."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from serve_app.errors import GenerationError
from serve_app.protocol.intake import Intake
from serve_app.protocol.messages import Request

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_THREADS = 4
_REMEMBERED = 64
_LONGEST_TOKEN = 32
_BREAK = "\ud800"
"""In no valid text."""


class Cursor:
    """A place in a grammar, which follows whichever sequence it is asked about."""

    def __init__(self, matcher: "LLMatcher", end_tokens: Sequence[int]) -> None:
        self._matcher, self._ends = matcher, set(end_tokens)
        self._end, *self._other_ends = end_tokens
        self._read: list[int] = []

    @property
    def fault(self) -> str:
        return self._matcher.get_error().partition("\n")[0]

    def mask_after(self, tokens: list[int]) -> bytes | None:
        """A `token_mask`. None for text that has ended or is not allowed, as a draft's may be."""
        read, matcher = self._read, self._matcher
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
        """llguidance knows of only the first."""
        if not (self._other_ends and mask[self._end // 8] >> self._end % 8 & 1):
            return mask
        wider = bytearray(mask)
        for token in self._other_ends:
            wider[token // 8] |= 1 << token % 8
        return bytes(wider)


class Compiler:
    """Makes a request's cursors, one a branch, away from the engine's thread."""

    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self._threads = ThreadPoolExecutor(_THREADS, "gptj-grammar")
        self._lock = threading.Lock()
        self._matcher = lru_cache(_REMEMBERED)(self._compile)

    def cursors(self, request: Request) -> Future[list[Cursor]]:
        return self._threads.submit(self._cursors, request)

    def _cursors(self, request: Request) -> list[Cursor]:
        matcher, ends = self._matcher(request.grammar), self._intake.card.end_tokens
        cursors = [Cursor(matcher.deep_copy(), ends) for _ in range(request.options.branches)]
        if fault := cursors[0].fault:
            raise GenerationError(f"the grammar does not suit this model's tokens: {fault}")
        for index, delivered in request.progress.items():
            allowed = cursors[index].mask_after(list(delivered.token_ids))
            if allowed is None and not delivered.finished:
                raise GenerationError("the tokens to resume from do not follow the grammar")
        return cursors

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        with self._lock:
            vocabulary = self._vocabulary
        return LLMatcher(vocabulary, grammar, log_level=0)

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        return LLTokenizer(TokenizerWrapper(_Spellings(self._intake)))


class _Spellings:
    """Our own bytes for each token, so that the grammar reads exactly the text that is sent."""

    bos_token_id = None

    def __init__(self, intake: Intake) -> None:
        self._tokenizer = tokenizer = intake.tokenizer
        self.eos_token_id = intake.card.config.eos_token_id
        self.tokens = list(map(tokenizer.token_bytes, range(tokenizer.vocab_size)))
        self._textless = {*tokenizer.special, *tokenizer.padding_rows, *intake.card.end_tokens}
        self.special_token_ids = sorted(self._textless)
        self._ids = {data: n for n, data in enumerate(self.tokens) if n not in self._textless}

    def __call__(self, text: str) -> list[int]:
        """How to spell text that the grammar forces: as the tokenizer does, unless it alters it."""
        pieces = self._tokenizer.break_special(text, _BREAK).split(_BREAK)
        tokens = [token for piece in pieces for token in self._tokenizer.encode(piece)]
        exact = self._tokenizer.spell(tokens) == text.encode()
        return tokens if exact and self._textless.isdisjoint(tokens) else self._greedily(text)

    def _greedily(self, text: str) -> list[int]:
        data, tokens = text.encode(), []
        while data:
            starts = (data[:length] for length in range(min(len(data), _LONGEST_TOKEN), 0, -1))
            if (start := next(filter(self._ids.__contains__, starts), None)) is None:
                break
            tokens.append(self._ids[start])
            data = data[len(start) :]
        return tokens
