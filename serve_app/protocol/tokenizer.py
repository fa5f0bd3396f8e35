"""Text to tokens and tokens to bytes, exactly: no special tokens added and no spaces tidied."""

import json
import re
from collections.abc import Iterable
from functools import cache, cached_property

import tokenizers

SPARE_ROW_NAME = re.compile(r"<\|extratoken_\d+\|>")
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_of_symbol() -> dict[str, int]:
    """Map each character of a byte-level BPE vocabulary to the byte that it stands for.

    Printable bytes stand for themselves, and the others are numbered from U+0100 up.
    """
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(b): b for b in printable} | {chr(256 + n): b for n, b in enumerate(others)}


_BYTES = _byte_of_symbol()


class Tokenizer:
    """A checkpoint's tokenizer, with the bytes of each token."""

    def __init__(self, tokenizer_json: str, vocab_size: int) -> None:
        self._inner = tokenizers.Tokenizer.from_str(tokenizer_json)
        self._inner.no_padding()
        self._inner.no_truncation()
        added = self._inner.get_added_tokens_decoder()
        self._added = {n: token.content for n, token in added.items()}
        self.special = {n: token.content for n, token in added.items() if token.special}
        """Maps the id of each special token to its text."""
        names = "|".join(map(re.escape, self.special.values()))
        self._special_start = re.compile(f"(?={names or '(?!)'}).", re.DOTALL)
        decoder = self._inner.decoder
        self._decoding = json.dumps(json.loads(decoder.__getstate__())) if decoder else ""
        # A reply may describe every prompt token, and `cache` answers with no Python call.
        self.token_bytes = cache(self._look_up)
        self.label = cache(self._label)
        self.vocab_size = vocab_size

    def encode(self, text: str) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        ids: list[int] = self._inner.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def break_special(self, text: str, mark: str) -> str:
        """Insert `mark` after the first character of each special token's name in `text`.

        If the result is split at the marks and each piece is encoded alone, no special token
        appears.
        """
        return self._special_start.sub(lambda start: start[0] + mark, text)

    def decode(self, tokens: Iterable[int]) -> str:
        return self.spell(tokens).decode(errors="replace")

    def spell(self, tokens: Iterable[int]) -> bytes:
        """Return the tokens' bytes, joined."""
        return b"".join(map(self.token_bytes, tokens))

    def shown_bytes(self, token: int, skip_special: bool) -> bytes:
        """Return the bytes that a token adds to the output: none for a skipped special token."""
        return b"" if skip_special and token in self.special else self.token_bytes(token)

    def _label(self, token: int) -> str:
        r"""Return a token's text for `logprobs`.

        A token that is not valid UTF-8 by itself is written like `bytes:\xf0\x9f`.
        """
        data = self.token_bytes(token)
        try:
            return data.decode() or f"<|unused_{token}|>"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    @cached_property
    def added_around(self) -> tuple[list[int], list[int]]:
        """The special tokens that transformers puts before a text, and after it. GPT-J has none."""
        encoded = self._inner.encode("a", add_special_tokens=True)
        own = [n for n, sequence in enumerate(encoded.sequence_ids) if sequence is not None]
        return (encoded.ids[: own[0]], encoded.ids[own[-1] + 1 :]) if own else ([], [])

    @cached_property
    def padding_rows(self) -> list[int]:
        """The ids of the vocabulary's padding: rows of the embedding that stand for no text.

        They have no token, or a name like `<|extratoken_1|>` that no fine-tune has made special.
        """
        names = enumerate(map(self._inner.id_to_token, range(self.vocab_size)))
        spare = (n for n, name in names if name is None or SPARE_ROW_NAME.fullmatch(name))
        return [row for row in spare if row not in self.special]

    def _look_up(self, token: int) -> bytes:
        if token in self._added:
            return str(self._added[token]).encode()
        name = self._inner.id_to_token(token)
        if name is None:
            return b""
        if '"ByteLevel"' in self._decoding and all(symbol in _BYTES for symbol in name):
            return bytes(_BYTES[symbol] for symbol in name)
        if '"ByteFallback"' in self._decoding and (byte := _FALLBACK_BYTE.fullmatch(name)):
            return bytes.fromhex(byte[1])
        if self._inner.decoder is None:
            return str(name).encode()
        # Other decoders drop the space before a text's first token, so put a letter there.
        return str(self._inner.decoder.decode(["a", name])).removeprefix("a").encode()
