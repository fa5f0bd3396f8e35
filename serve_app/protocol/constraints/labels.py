"""How a label follows a prompt. A model reads the space between two words as part of the second."""

import re
from collections.abc import Sequence
from typing import TypeVar

from serve_app.protocol.tokenizer import Tokenizer

P = TypeVar("P", bound=str | Sequence[int])

_NO_SPACE_AFTER = re.compile(r"""(\s|[(\[{“‘]|(^|[\s(\[{])["'`]|:")\Z""")  # noqa: RUF001
"""White space, or an opening bracket or quote."""
_TOKENS_READ = 4


def without_final_space(prompt: P) -> P:
    """The space moves to the label."""
    if isinstance(prompt, str) and not prompt.endswith("  "):
        return prompt.removesuffix(" ")  # type: ignore[return-value]
    return prompt


def wants_space(prompt: Sequence[int], tokenizer: Tokenizer) -> bool:
    """Whether a word that comes next begins with a space, as it does after `Category:`."""
    return bool(prompt) and not _NO_SPACE_AFTER.search(tokenizer.decode(prompt[-_TOKENS_READ:]))


def spaced(label: str) -> str:
    return " " + label if label[:1].strip() else label
