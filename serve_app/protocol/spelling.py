"""Incremental UTF-8 decoding of tokens' bytes, since one character may span several tokens."""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

from serve_app.protocol.messages import Request
from serve_app.protocol.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4
_CONTINUATION_BYTES = range(0x80, 0xC0)


class Spelling(NamedTuple):
    """The state of an incremental UTF-8 decoder. It is immutable, so beams can share it."""

    undecoded: bytes = b""
    """The bytes of an unfinished character."""
    from_prompt: bool = False
    """Whether the unfinished character began in the prompt."""
    drops_space: bool = False
    """Whether to drop a space that begins the text. The first byte read turns this off."""

    @staticmethod
    def after(prompt: Sequence[int], tokenizer: Tokenizer) -> "Spelling":
        """Return the state at the end of a prompt, which may stop in the middle of a character."""
        _, left = Spelling().read(tokenizer.spell(prompt[-_LONGEST_CHARACTER:]))
        return Spelling(left.undecoded, from_prompt=bool(left.undecoded))

    @staticmethod
    def before_output(request: Request, tokenizer: Tokenizer) -> "Spelling":
        """Return the state in which a request's generated text begins."""
        return Spelling.after(request.prompt, tokenizer)._replace(drops_space=request.drops_space)

    def read(self, data: bytes) -> tuple[str, "Spelling"]:
        """Return the characters that `data` completes, and the new state."""
        if self.drops_space and data:
            return self._replace(drops_space=False).read(data.removeprefix(b" "))
        if not self.undecoded and data.isascii():
            return data.decode(), self
        data = self.undecoded + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        left = Spelling(data[used:], self.from_prompt and not text)
        # A character that the prompt broke off and the output never completed is not new text.
        return text.removeprefix("\ufffd") if self.from_prompt else text, left

    def abandoned_by(self, data: bytes) -> int:
        """Return how many U+FFFD characters the pending bytes turn into if `data` comes next.

        That is 0 unless `data` starts a new character, which leaves the pending character
        incomplete.
        """
        if self.from_prompt or not data or data[0] in _CONTINUATION_BYTES:
            return 0
        return len(self.undecoded.decode(errors="replace"))
