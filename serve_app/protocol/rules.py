"""Options that can be large, in forms that cost the engine's thread next to nothing to apply."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from serve_app.protocol.tokenizer import Tokenizer


class Biases:
    def __init__(self, amounts: Mapping[int, float]) -> None:
        self.tokens = np.fromiter(amounts.keys(), np.int64)
        self.amounts = np.fromiter(amounts.values(), np.float32)


class BadWords:
    """A phrase's last token is banned after the others, which are its lead."""

    def __init__(self, words: Iterable[str], tokenizer: Tokenizer) -> None:
        # A word is spelt with other tokens after a space than at the start of a line.
        spellings = {form for word in words for form in (word, " " + word.lstrip(" "))}
        lasts = defaultdict(list)
        for *lead, last in filter(None, map(tokenizer.encode, spellings)):
            lasts["".join(map(chr, reversed(lead)))].append(last)
        # Backwards and a character a token, so that one search follows all that end alike.
        self._lasts = {lead: np.array(tokens, np.int64) for lead, tokens in lasts.items()}
        self._leads = sorted(self._lasts)

    def banned_after(self, backwards: Iterator[int]) -> Iterator[np.ndarray]:
        """Given a text's tokens from the last to the first, of which it seldom reads many."""
        ending = ""
        while (at := bisect_left(self._leads, ending)) < len(self._leads):
            if self._leads[at] == ending:
                yield self._lasts[ending]
            if not self._leads[at].startswith(ending) or (token := next(backwards, None)) is None:
                return
            ending += chr(token)


def token_mask(tokens: Iterable[int], vocab_size: int) -> bytes:
    """A bit for each token, lowest first, in whole 32-bit words: as llguidance writes its masks."""
    allowed = np.zeros(-(-vocab_size // 32) * 32, bool)
    allowed[list(tokens)] = True
    return np.packbits(allowed, bitorder="little").tobytes()
