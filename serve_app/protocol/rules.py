"""Logit biases, banned words and allowed tokens, in forms that are quick to apply."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from serve_app.protocol.tokenizer import Tokenizer


class Biases:
    """A request's `logit_bias`, as parallel arrays."""

    def __init__(self, amounts: Mapping[int, float]) -> None:
        self.tokens = np.fromiter(amounts.keys(), np.int64)
        self.amounts = np.fromiter(amounts.values(), np.float32)


class BadWords:
    """An index of `bad_words`, for finding the tokens that would complete a banned phrase.

    A phrase's last token is banned whenever the text ends with the tokens before it, its "lead".
    """

    def __init__(self, words: Iterable[str], tokenizer: Tokenizer) -> None:
        # A word has different tokens after a space than at the start of a line.
        spellings = {form for word in words for form in (word, " " + word.lstrip(" "))}
        lasts = defaultdict(list)
        for *lead, last in filter(None, map(tokenizer.encode, spellings)):
            lasts["".join(map(chr, reversed(lead)))].append(last)
        # A lead is stored reversed, a character for each token, so that bisection matches suffixes.
        self._lasts = {lead: np.array(tokens, np.int64) for lead, tokens in lasts.items()}
        self._leads = sorted(self._lasts)

    def banned_after(self, backwards: Iterator[int]) -> Iterator[np.ndarray]:
        """Yield arrays of the tokens that may not follow a text.

        `backwards` gives the text's tokens from last to first. Reading stops once they cannot match
        the lead of any phrase.
        """
        ending = ""
        while (at := bisect_left(self._leads, ending)) < len(self._leads):
            if self._leads[at] == ending:
                yield self._lasts[ending]
            if not self._leads[at].startswith(ending) or (token := next(backwards, None)) is None:
                return
            ending += chr(token)


def token_mask(tokens: Iterable[int], vocab_size: int) -> bytes:
    """Return `tokens` as a bit mask in llguidance's layout: lowest bit first, in 32-bit words."""
    allowed = np.zeros(-(-vocab_size // 32) * 32, bool)
    allowed[list(tokens)] = True
    return np.packbits(allowed, bitorder="little").tobytes()
