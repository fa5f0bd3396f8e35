"""Makes the bodies of a benchmark's requests, from the user's file or from random words."""

import random
from collections.abc import Iterator
from itertools import count
from typing import Any

from serve_app.protocol.fields.synonyms import SYNONYMS
from serve_app.tables.inputs import read_rows
from serve_app.tables.row_maker import RowSpec
from serve_app.tables.rows import InputError, Notify
from serve_app.tables.settings import ReadingSettings

Body = dict[str, Any]

_WORDS = """
    the of and to in is that for it as was with be by on not he this are or his from at which but
    have an they you were her she there would their we him been has when who will more no if out so
    said what up its about into than them can only other new some could time these two may then do
    first any my now such like our over man me even most made after also did many before must
""".split()  # noqa: SIM905
"""Words that nearly every tokenizer reads as one token when they follow a space."""
_TAG_WORDS = 5
_MOST_ROWS = 100_000
_LENGTH_FIELDS = {"max_tokens", *(name for name in SYNONYMS if SYNONYMS[name] == "max_tokens")}
_ROW_SPEC = RowSpec(fields=frozenset(_LENGTH_FIELDS), calls=True)


def of_length(tokens: int, *, repeat: bool) -> Iterator[Body]:
    """Yield prompts of `tokens` random words for ever. The words differ in every run.

    With `repeat`, the same prompt is yielded every time, so that a prefix cache can help.
    """
    prompt = _words(tokens)
    while True:
        yield {"prompt": prompt if repeat else _words(tokens)}


def from_file(
    source: str, settings: ReadingSettings, notify: Notify, *, repeat: bool
) -> Iterator[Body]:
    """Yield the file's prompts for ever, in a random order.

    Once all have been sent, each is given a random prefix so that it misses the server's prefix
    cache, unless `repeat` is set.
    """
    bodies = []
    for row in read_rows(source, settings, _ROW_SPEC, notify, _MOST_ROWS):
        if row.error or row.call:
            problem = row.error or "is a whole API call; give prompts or messages"
            raise InputError(f"{source}, line {row.line}: {problem}")
        body = {"messages": row.messages} if row.messages else {"prompt": row.prompt}
        bodies.append(body | row.options)
    return _cycle(bodies, notify, repeat)


def _cycle(bodies: list[Body], notify: Notify, repeat: bool) -> Iterator[Body]:
    for turn in count():
        random.shuffle(bodies)
        if turn == 1 and not repeat:
            notify(
                f"Every prompt has been sent. Repeats will start with {_TAG_WORDS} random words."
            )
        for body in bodies:
            yield _tagged(body) if turn and not repeat else body


def _tagged(body: Body) -> Body:
    """Return the body with a few random words before its prompt or first message."""
    tag = f"{_words(_TAG_WORDS).lstrip()}\n"
    if "messages" in body:
        first, *others = body["messages"]
        return body | {"messages": [first | {"content": tag + first["content"]}, *others]}
    if isinstance(body["prompt"], str):
        return body | {"prompt": tag + body["prompt"]}
    return body | {"prompt": random.choices(range(256), k=_TAG_WORDS) + body["prompt"]}


def _words(length: int) -> str:
    return "".join(f" {word}" for word in random.choices(_WORDS, k=length))
