"""Decides whether a label of a `choice` constraint needs a leading space after the prompt.

The tokenizer makes a space part of the next word's token, so the space belongs to the label.
"""

import re
from collections.abc import Sequence
from typing import TypeVar

from serve_app.protocol.tokenizer import Tokenizer

P = TypeVar("P", bound=str | Sequence[int])

_NO_SPACE_AFTER = re.compile(r"""(\s|[(\[{“‘]|(^|[\s(\[{])["'`]|:")\Z""")  # noqa: RUF001
"""Matches a text that ends in whitespace, an opening bracket or an opening quote."""
_TOKENS_READ = 4


def without_final_space(prompt: P) -> P:
    """Strip a single trailing space from a text prompt, so that the label can begin with it."""
    if isinstance(prompt, str) and not prompt.endswith("  "):
        return prompt.removesuffix(" ")  # type: ignore[return-value]
    return prompt


def wants_space(prompt: Sequence[int], tokenizer: Tokenizer) -> bool:
    """Whether the word after a prompt should begin with a space, as it does after `Category:`."""
    return bool(prompt) and not _NO_SPACE_AFTER.search(tokenizer.decode(prompt[-_TOKENS_READ:]))


def spaced(label: str) -> str:
    """Return the label with a leading space, unless it is empty or begins with whitespace."""
    return " " + label if label[:1].strip() else label
