"""Text from tokens' bytes as they come, when a character may be split among several tokens."""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

from serve_app.protocol.messages import Request
from serve_app.protocol.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4
_CONTINUATION_BYTES = range(0x80, 0xC0)


class Spelling(NamedTuple):
    """The bytes of an unfinished character. It is a value, so beams can share and branch it."""

    undecoded: bytes = b""
    from_prompt: bool = False
    drops_space: bool = False
    """Until the first byte of a text whose leading space is not shown."""

    @staticmethod
    def after(prompt: Sequence[int], tokenizer: Tokenizer) -> "Spelling":
        _, left = Spelling().read(tokenizer.spell(prompt[-_LONGEST_CHARACTER:]))
        return Spelling(left.undecoded, from_prompt=bool(left.undecoded))

    @staticmethod
    def before_output(request: Request, tokenizer: Tokenizer) -> "Spelling":
        return Spelling.after(request.prompt, tokenizer)._replace(drops_space=request.drops_space)

    def read(self, data: bytes) -> tuple[str, "Spelling"]:
        """The characters that `data` completes, and what is left."""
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
        """How many replacement characters come before `data`, if it starts a new character."""
        if self.from_prompt or not data or data[0] in _CONTINUATION_BYTES:
            return 0
        return len(self.undecoded.decode(errors="replace"))
